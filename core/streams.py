"""Independent named random streams, so that changing one setting affects no other draw."""

from hashlib import sha256

import numpy as np


def create_rng(seed: int, *stream_name: str | int) -> np.random.Generator:
    """Return the generator of one stream, such as `create_rng(0, "neutral", "borrowed")`."""
    digest = sha256(repr((int(seed), *map(str, stream_name))).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest, "little"))
