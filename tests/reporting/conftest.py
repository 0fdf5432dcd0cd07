import pytest

import reticent


@pytest.fixture(scope="session")
def small():
    """The settings of a fast game of 48 players."""
    return {
        "data.synthetic": {"users": 60, "items": 40, "ratings": 900},
        "server.shrinkage": 5,
        "users.tolerance": 0.03,
        "run.solver": "compiled",
    }


@pytest.fixture(scope="session")
def play(small):
    def run_game(overrides=None, data=None):
        return reticent.run(small, data=data, overrides=overrides, verbose=False)

    return run_game


@pytest.fixture(scope="session")
def special_names():
    """Ids and titles that HTML, mathtext, a legend or a spreadsheet could interpret."""
    return ["<b>", "$x_1$", "=1+1", "50%_off", "_first", "$\\frac{"]


@pytest.fixture(scope="session")
def two_players():
    return reticent.compare("two-players", verbose=False)
