import gc
import os
from pathlib import Path

import pytest
from command_line import command  # noqa: F401
from hypothesis import HealthCheck, Phase, settings

# The tests share the cores out among themselves, so a library's idle threads must not spin.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}
gc.set_threshold(100_000)  # As the command line does.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # Examples are seeds, which do not shrink.
    max_examples=int(os.environ.get("RETICENT_EXAMPLES", "20")),
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The directory of real data sets, such as `real_data / "ml-100k"`."""
    directory = os.environ.get("RETICENT_DATA")
    if not directory:
        pytest.skip("set RETICENT_DATA to run tests on real data")
    return Path(directory).resolve()
