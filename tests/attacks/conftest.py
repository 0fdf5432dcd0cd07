from functools import cache

import pytest

import reticent


@pytest.fixture(scope="session")
def play():
    """Run and cache a scenario on the embedded data. `users__noise=2` sets `users.noise`."""

    @cache
    def run_scenario(scenario="selfish", **settings):
        overrides = {key.replace("__", "."): value for key, value in settings.items()}
        return reticent.run(
            scenario, overrides={"run.solver": "compiled", **overrides}, verbose=False
        )

    return run_scenario
