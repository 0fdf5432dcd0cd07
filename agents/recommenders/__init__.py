"""Collaborative filtering models, and the statistics that they learn from the training data."""
