"""Obfuscation strategies, and the server's corrections for them."""
