"""Cooperation modes, grouping rules and joint optimisation."""
