"""The threat model: attacks by an honest-but-curious server on a finished game."""

ATTACKS = ("reconstruction", "attribute", "linkage")
"""On implicit feedback, `reconstruction` is membership inference."""
KNOWN_ITEM_COUNT = 8
"""The default number of a target's items that the linkage attack knows."""
