"""The privacy game: its population, best-response dynamics and outcome."""
