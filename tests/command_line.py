"""Running the command line, in this process or in a subprocess."""

import subprocess
import sys
from typing import NamedTuple

import pytest

from reticent import cli


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Run `reticent ...` in an empty directory, without the cost of a new interpreter."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, settings=()):
        options = [token for setting in settings for token in ("--set", setting)]
        monkeypatch.setattr(sys, "argv", ["reticent", *map(str, arguments), *options])
        with pytest.raises(SystemExit) as exit_info:
            cli.run_command()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command


def start_process(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-m", "reticent", *map(str, arguments)], **pipes, **options
    )
