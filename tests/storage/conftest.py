import pytest

import reticent


@pytest.fixture(scope="session")
def example_results():
    """One run of `two-players`, for tests that only need results to save."""
    return reticent.run("two-players", verbose=False)
