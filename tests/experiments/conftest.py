import pandas as pd
import pytest

import reticent

TINY_SETTINGS = {
    "data.synthetic.users": 30,
    "data.synthetic.items": 40,
    "data.synthetic.ratings": 500,
    "server.history": "training",
    "server.shrinkage": 5,
    "run.solver": "compiled",
}


@pytest.fixture(scope="session")
def tiny():
    """Settings for a game that takes milliseconds."""
    return dict(TINY_SETTINGS)


@pytest.fixture(scope="session")
def study():
    return {
        "scenarios": ["selfish", "exchange"],
        "replicates": 4,
        "settings": TINY_SETTINGS,
        "grid": {"users.tolerance": [0.01, 0.1]},
    }


@pytest.fixture(scope="session")
def sweep():
    """`reticent.sweep`, by default serial and with no logging and no report."""

    def run_sweep(study, **options):
        defaults = {"verbose": False, "report": False}
        if "scheduler" not in options:
            defaults["workers"] = 1
        return reticent.sweep(study, **defaults | options)

    return run_sweep


@pytest.fixture(scope="session")
def reference(study, sweep):
    """The results of running `study` serially."""
    return sweep(study)


@pytest.fixture(scope="session")
def assert_same():
    def assert_tables_equal(actual, expected):
        for name in "runs", "measures", "means", "differences", "overview":
            pd.testing.assert_frame_equal(
                actual.tables[name], expected.tables[name], check_exact=True
            )

    return assert_tables_equal


@pytest.fixture
def after_each_cell(monkeypatch):
    """Register a callback that receives the number of checkpointed cells after each write."""
    from reticent.experiments.checkpoint import Checkpoint

    def register_callback(callback):
        write_result = Checkpoint.write_result
        count = 0

        def write_and_notify(checkpoint, spec, result):
            nonlocal count
            write_result(checkpoint, spec, result)
            count += 1
            callback(count)

        monkeypatch.setattr(Checkpoint, "write_result", write_and_notify)

    return register_callback
