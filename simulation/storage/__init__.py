"""The `Results` object, and its directory on disk."""
