"""Checkpoints: what is saved, what is reused, and resuming after an interruption."""

import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
import tomli_w

import reticent
from reticent.experiments import specs

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")


@pytest.fixture(scope="module")
def long_study(study, sweep, tmp_path_factory):
    file = tmp_path_factory.mktemp("long") / "long.toml"
    file.write_text(tomli_w.dumps(study | {"replicates": 10}))
    return file, sweep(file)


def build_command(file, out, workers):
    options = ["--out", out, "--no-report", "--workers", str(workers)]
    return [sys.executable, "-m", "reticent", "sweep", file, *options]


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
@pytest.mark.slow
def test_an_interrupted_sweep_resumes(signal_name, long_study, sweep, assert_same, tmp_path):
    file, expected = long_study
    out = tmp_path / "out"
    log = tmp_path / "out.cells-wal"
    with subprocess.Popen(
        build_command(file, out, 2),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        while not (log.exists() and log.stat().st_size > 100_000):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        workers = psutil.Process(process.pid).children()
        try:
            with pytest.raises(reticent.InputError, match="Another sweep is using"):
                sweep(file, out=out)
        finally:
            process.send_signal(getattr(signal, signal_name))
            process.send_signal(signal.SIGCONT)
        # The worker holds this pipe too, so end of file shows that no process is left.
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode and not out.exists() and workers

    resumed = sweep(file, out=out)
    assert resumed.summary["reused"] > 0 and resumed.summary["played"] > 0
    assert_same(reticent.load(out), expected)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out.cells"]


@posix_only
@pytest.mark.slow
def test_a_full_disk_loses_nothing(long_study, sweep, assert_same, tmp_path):
    import resource

    file, expected = long_study
    out = tmp_path / "out"
    process = subprocess.run(
        build_command(file, out, 1),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000)),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1 and "Cannot write the checkpoint" in process.stderr
    assert "Traceback" not in process.stderr and not out.exists()
    resumed = sweep(file, out=out)
    assert resumed.summary["reused"] > 0
    assert_same(resumed, expected)


@pytest.mark.slow
def test_every_finished_cell_is_checkpointed(study, sweep, after_each_cell, tmp_path):
    def raise_interrupt(count):
        if count == 5:
            raise KeyboardInterrupt

    after_each_cell(raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        sweep(study, out=tmp_path / "out")
    assert sweep(study, out=tmp_path / "out").summary["played"] == 11
    assert sweep(study, out=tmp_path / "out").summary["played"] == 0


@pytest.mark.slow
def test_a_directory_is_replaced_only_if_no_result_is_lost(study, sweep, tmp_path):
    out = tmp_path / "out"
    small = study | {"replicates": 1}
    sweep(small, out=out)
    grown = sweep(small, out=out, overrides={"grid.users.tolerance": [0.01, 0.1, 1]})
    assert grown.summary["played"] == 2 and not list(tmp_path.glob("*earlier*"))

    assert sweep(small, out=out, overrides={"users.neutral": "random"}).summary["reused"] == 0
    kept = reticent.load(tmp_path / "out-earlier-1")
    pd.testing.assert_frame_equal(kept.tables["runs"], grown.tables["runs"])

    (out / "notes.txt").write_text("mine")
    sweep(small, out=out, overrides={"users.neutral": "random"})
    assert (out / "notes.txt").read_text() == "mine" and not (tmp_path / "out-earlier-2").exists()

    with pytest.raises(reticent.InputError, match="holds results already"):
        sweep(small | {"name": "another"}, out=out)
    sweep(small | {"name": "another"}, out=out, overwrite=True)
    assert reticent.load(out).name == "another"


@pytest.mark.parametrize("key", ["data.source", "server.similarity", "server.weights"])
@pytest.mark.parametrize("as_file", [True, False])
def test_changed_inputs_are_never_reused(key, as_file, sweep, tmp_path):
    tables = {
        "data.source": pd.DataFrame(
            {"user": [*"112233"], "item": [*"ABBCBC"], "rating": [4.0, 5, 1, 1, 4, 2]}
        ),
        "server.similarity": pd.DataFrame({"a": [*"AAB"], "b": [*"BCC"], "value": [0.4, 0.3, 0.6]}),
        "server.weights": pd.DataFrame({"user": [*"123"], "weight": [1.0, 2, 3]}),
    }

    def run_study():
        settings = dict(tables)
        for name, table in tables.items() if as_file else ():
            settings[name] = tmp_path / f"{name}.csv"
            table.to_csv(settings[name], index=False)
        settings |= {"mode": "selfish", "server.recommender": "weighted", "users.tolerance": 0.1}
        return sweep({"scenarios": ["two-players"]}, overrides=settings, out=tmp_path / "out")

    before = run_study()
    assert run_study().summary["played"] == 0
    tables[key].iloc[1, -1] *= 0.5
    after = run_study()
    assert after.summary["played"] == 1
    assert after.tables["runs"]["privacy"].item() != before.tables["runs"]["privacy"].item()


@pytest.mark.parametrize("package", ["reticent", "scikit-learn", "scipy"])
def test_another_version_reuses_nothing(package, study, sweep, tmp_path, monkeypatch):
    sweep(study, overrides={"replicates": 1}, out=tmp_path / "out")
    installed = specs.get_versions()
    assert package in installed
    monkeypatch.setattr(specs, "get_versions", lambda: installed | {package: "99"})
    monkeypatch.setattr(specs, "compute_code_digest", specs.compute_code_digest.__wrapped__)
    assert sweep(study, overrides={"replicates": 1}, out=tmp_path / "out").summary["reused"] == 0


@pytest.mark.slow
def test_a_python_function_is_never_reused(study, sweep, tmp_path):
    members = [0, 1]
    settings = {"replicates": 1, "cooperation.groups": lambda society, rng: [members]}
    before = sweep(study, overrides=settings, out=tmp_path / "out", workers=2)
    members.append(2)
    after = sweep(study, overrides=settings, out=tmp_path / "out", workers=2)
    assert (after.summary["played"], after.summary["reused"]) == (2, 2)
    assert list(after.tables["runs"]["borrowed"] > before.tables["runs"]["borrowed"])[2:] == [1, 1]


def test_no_file_is_left_without_an_output_directory(study, sweep, tmp_path, monkeypatch):
    weights = tmp_path / "weights.csv"
    weights.write_text("user,weight\n1,2\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sweep(study, overrides={"replicates": 1, "server.weights": weights})
    assert list(tmp_path.iterdir()) == [weights]


@pytest.mark.parametrize("database", [True, False])
def test_a_file_that_is_not_a_checkpoint_is_not_modified(database, study, sweep, tmp_path):
    file = tmp_path / "out.cells"
    if database:
        connection = sqlite3.connect(file)
        connection.execute("CREATE TABLE mine (x)")
        connection.close()
    else:
        file.write_text("my notes on cells\n" * 100)
    content = file.read_bytes()
    with pytest.raises(reticent.InputError, match="not a checkpoint"):
        sweep(study, out=tmp_path / "out")
    assert file.read_bytes() == content


def test_the_code_digest_covers_every_module_that_a_run_imports(study, sweep, monkeypatch):
    sweep(study, overrides={"replicates": 1})
    hashed_paths = set()

    def record_path(path, **options):
        hashed_paths.add(path)
        return ""

    monkeypatch.setattr(Path, "read_text", record_path)
    specs.compute_code_digest.__wrapped__()
    for name, module in list(sys.modules.items()):
        if name.startswith("reticent.") and ".reporting" not in name:
            assert Path(module.__file__) in hashed_paths


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"PAR1")])
@pytest.mark.slow
def test_a_corrupt_directory_is_rebuilt_from_the_checkpoint(
    damage, study, sweep, assert_same, tmp_path
):
    out = tmp_path / "out"
    expected = sweep(study, out=out)
    for table in "timings", "runs", "overview":
        damage(out / f"{table}.parquet")
    assert sweep(study, out=out).summary["played"] == 0
    assert_same(reticent.load(out), expected)
