"""The Mesa models: the privacy game and trust-driven privacy."""
