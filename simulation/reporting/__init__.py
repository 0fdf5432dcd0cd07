"""Figures, reports, exported tables and the dashboard."""
