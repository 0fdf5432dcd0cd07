"""The compiled solver's cache, and its behaviour when interrupted."""

import ast
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from small_games import generate_ratings, start_game

from reticent.agents.solvers import numba as compiled


@pytest.mark.slow
def test_kernels_load_without_a_writable_cache_directory():
    environment = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    environment.pop("NUMBA_CACHE_DIR", None)
    code = """
import reticent, reticent.models.trust.play
assert reticent.run("two-players").converged
"""
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_kernels_import_no_constant_from_outside_their_package():
    """numba freezes constants, and the cache key covers only that package's files."""
    files = [
        path
        for path in Path(compiled.__path__[0]).glob("*.py")
        if "kernel\ndef" in path.read_text(encoding="utf-8")
    ]
    assert files
    for path in files:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and not node.module.startswith(compiled.__name__):
                assert not [alias.name for alias in node.names if alias.name.isupper()], path


def test_a_game_resumes_after_an_interrupted_step(monkeypatch):
    game, uninterrupted = start_game(generate_ratings(0)), start_game(generate_ratings(0))
    uninterrupted.run_model()
    game.step()

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(game.solver, "respond", raise_interrupt)
        game.step()
    for _ in range(uninterrupted.round):
        game.step()
    assert game.converged and game.round == uninterrupted.round


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="Sends a signal")
def test_sigint_terminates_a_kernel_that_never_returns():
    code = """
import signal, threading, numba, numpy, reticent, reticent.cli
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

@numba.njit("float64(float64, boolean[:])", nogil=True)
def run_forever(x, has_started):
    has_started[0] = True
    while x > 0:
        x = 1 + x / 2
    return x

def report_start(has_started):
    while not has_started[0]:
        pass
    print("started", flush=True)

def run_scenario(*_, **__):
    has_started = numpy.zeros(1, bool)
    threading.Thread(target=report_start, args=[has_started], daemon=True).start()
    run_forever(1.0, has_started)

reticent.run = run_scenario
reticent.cli.main()
"""
    command = [sys.executable, "-c", code, "run", "selfish"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"started\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
