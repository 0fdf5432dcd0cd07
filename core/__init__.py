"""Infrastructure for every layer: sparse ratings, random streams, errors, files and threads."""
