"""Reproductions of the two source papers."""
