import logging
from dataclasses import replace

import pytest

from reticent.data.known import KNOWN_SETS
from reticent.data.source import read_source
from reticent.scenarios.data import Data


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No test here may reach a real URL or the real cache."""
    monkeypatch.setenv("RETICENT_CACHE", str(tmp_path / "cache"))
    for name, known in KNOWN_SETS.items():
        archives = tuple(archive._replace(url="none:/none.zip") for archive in known.archives)
        monkeypatch.setitem(KNOWN_SETS, name, replace(known, archives=archives))


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def read_data():
    return lambda source, **settings: read_source(Data(source=source, **settings))


@pytest.fixture
def to_dict():
    """Convert ratings to {(user, item): rating}."""

    def to_dict(source, ratings=None):
        ratings = source.ratings if ratings is None else ratings
        pairs = zip(source.users[ratings.users], source.items[ratings.items], strict=True)
        return dict(zip(pairs, ratings.values.tolist(), strict=True))

    return to_dict


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, logger="reticent")
    return caplog
