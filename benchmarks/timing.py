"""Helpers shared by the benchmarks. Standard library only, because the peers import it too."""

import os
import subprocess
import sys
import venv
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

DATA = Path(os.environ.get("RETICENT_DATA", "")).resolve()
PEER_REQUIREMENTS = ("lenskit==2026.4.0", "cornac==3.0.1")
RETICENT = (sys.executable, "-m", "reticent")

Rows = Iterator[Iterable[str]]
"""A table's header, then its rows."""


class ProcessResult(NamedTuple):
    seconds: float
    peak_bytes: int
    stdout: bytes


def require_data() -> None:
    if not (DATA / "ml-100k").is_dir():
        sys.exit("Set RETICENT_DATA to the directory that holds ml-100k and the other data sets.")


def time_call[Result](function: Callable[[], Result]) -> tuple[float, Result]:
    """Return the seconds that one call takes, and its result."""
    start_time = perf_counter()
    result = function()
    return perf_counter() - start_time, result


def time_fastest[Result](function: Callable[[], Result], budget: float = 4) -> tuple[float, Result]:
    """Repeat `function` for `budget` seconds, and return its minimum time and its last result."""
    times: list[float] = []
    while sum(times) < budget:
        seconds, result = time_call(function)
        times.append(seconds)
    return min(times), result


def run_process(*command: object) -> ProcessResult:
    """Run `command` in a temporary directory, and exit if it fails. Needs a Unix system.

    A child's peak memory starts from its parent's, so call this while the parent is small.
    """
    arguments = [str(argument) for argument in command]
    with TemporaryDirectory() as directory, Path(directory, "stderr").open("w+") as stderr:
        start_time = perf_counter()
        with subprocess.Popen(
            arguments, cwd=directory, stdout=subprocess.PIPE, stderr=stderr
        ) as process:
            stdout = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        seconds = perf_counter() - start_time
        if status:
            stderr.seek(0)
            sys.exit(f"{arguments} failed:\n{stderr.read()}")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return ProcessResult(seconds, usage.ru_maxrss * bytes_per_unit, stdout)


def print_table(rows: Rows) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    for index, row in enumerate(map(list, rows)):
        print("|", " | ".join(row), "|", flush=True)
        if index == 0:
            print("|---" * len(row) + "|")
    print()


def install_peers(environment: Path) -> Path:
    """Install the peer libraries in a virtual environment, and return its interpreter."""
    python = environment.absolute() / "bin/python"
    if not python.exists():
        venv.create(environment, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_REQUIREMENTS], check=True)
    return python
