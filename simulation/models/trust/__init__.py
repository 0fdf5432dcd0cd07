"""Trust-driven privacy and its control conditions."""
