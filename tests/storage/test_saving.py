"""Saving is all-or-nothing, and never loses earlier results or a user's files."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pandas as pd
import pytest
from command_line import start_process
from small_games import build_settings, generate_ratings

import reticent
from reticent.reporting import saving
from reticent.storage.results import FORMAT

FORMAT_1 = Path(__file__).parents[1] / "saved" / "format-1"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


def read_tree(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


@pytest.fixture
def original_files(command, example_results):
    """Save a run in `out`, and return the content of every file."""
    reticent.save(example_results, "out", report=False)
    return read_tree(".")


def test_only_a_results_directory_is_replaced_and_only_with_overwrite(command, original_files):
    arguments = ["run", "two-players", "--no-report", "--set", "mode=selfish", "--out"]
    assert "--overwrite" in command(*arguments, "out").err
    assert command(*arguments, ".", "--overwrite").status == 2
    assert command(*arguments, "out/summary.json/inner").status == 2
    assert read_tree(".") == original_files
    assert command(*arguments, "out", "--overwrite").status == 0
    assert reticent.load("out").summary["mode"] == "selfish"
    assert [path.name for path in Path().iterdir()] == ["out"]


@pytest.mark.slow
def test_default_directories_are_numbered(command):
    for _ in range(2):
        command("run", "two-players", "--no-report")
    assert sorted(path.name for path in Path("results").iterdir()) == [
        "two-players",
        "two-players-2",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("options", "status"), [([], 0), (["--out", "results/two-players"], 2)])
def test_directory_filled_by_another_run_falls_back_to_a_numbered_one(
    command, monkeypatch, options, status
):
    reticent.run("two-players", overrides={"name": "other"}, out="other", report=False)
    stage_directory = saving.stage_directory

    def fill_then_stage(directory):
        shutil.copytree("other", directory)
        return stage_directory(directory)

    monkeypatch.setattr(saving, "stage_directory", fill_then_stage)
    finished = command("run", "two-players", "--no-report", *options)
    assert finished.status == status and "two-players-2" in finished.err
    assert "--overwrite" not in finished.err
    names = [reticent.load(path).name for path in sorted(Path("results").iterdir())]
    assert names == ["other", "two-players"]


USER_FILES = [
    "notes.txt",
    "ratings.parquet",
    "figures/custom.png",
    "tables/custom.tex",
    "audit/notes.txt",
]


@pytest.mark.slow
@pytest.mark.parametrize("format_1", [False, True])
def test_no_command_touches_user_files(command, format_1):
    if format_1:
        shutil.copytree(FORMAT_1, "r")
    else:
        command("run", FORMAT_1 / "scenario.toml", "--out", "r", "--no-report")
    assert command("audit", "r").status == 0
    for name in USER_FILES:
        Path("r", name).parent.mkdir(exist_ok=True)
        Path("r", name).write_text(name)
    Path("r/ratings.csv").write_text("1,A,4\n1,B,5\n2,B,1\n2,C,1\n")
    assert command("audit", "r").status == command("report", "r").status == 0
    arguments = ["run", "two-players", "--data", "r/ratings.csv", "--out", "r", "--overwrite"]
    assert command(*arguments, "--no-report").status == 0
    assert [Path("r", name).read_text() for name in USER_FILES] == USER_FILES
    managed = {"manifest.json", *json.loads(Path("r/manifest.json").read_text())["files"]}
    remaining = {path.relative_to("r").as_posix() for path in read_tree("r")}
    assert remaining == managed | {*USER_FILES, "ratings.csv"}
    # Format 1 has no checksums, so its files are backed up instead of deleted.
    expected = {"r", "r-earlier-1"} if format_1 else {"r"}
    assert {path.name for path in Path().iterdir()} == expected
    if format_1:
        backup = read_tree("r-earlier-1")
        for path, content in read_tree(FORMAT_1).items():
            assert backup.pop("r-earlier-1" / path.relative_to(FORMAT_1)) == content
        assert not backup


@pytest.mark.slow
def test_edited_file_is_backed_up_and_unlisted_file_is_never_moved(command, original_files):
    Path("out/tables/overview.tex").write_text("edited")
    assert (
        "out-earlier-1"
        in command("run", "two-players", "--out", "out", "--overwrite", "--no-report").err
    )
    assert read_tree("out-earlier-1") == {Path("out-earlier-1/tables/overview.tex"): b"edited"}

    Path("out/report.html").write_text("unlisted")
    before = read_tree("out")
    assert "report.html" in command("report", "out").err
    assert "saved in" in command("run", "two-players", "--out", "out", "--overwrite").err
    assert read_tree("out") == before and reticent.load("out-2").converged


def test_replay_into_its_own_directory_keeps_its_input(command):
    reticent.run(build_settings(), data=generate_ratings(0), out="r", report=False)
    for _ in range(2):
        rerun = command("run", "r/scenario.toml", "--out", "r", "--overwrite", "--no-report")
        assert rerun.status == 0


def test_loaded_results_are_saved_with_their_inputs(command):
    reticent.run(build_settings(), data=generate_ratings(0), out="r", report=False)
    reticent.save(reticent.load("r"), "copy", report=False)
    assert reticent.run("copy/scenario.toml").declared.equals(reticent.load("r").declared)


def test_locked_file_keeps_the_old_results_and_saves_the_new(command, original_files, monkeypatch):
    rename = Path.rename

    def rename_unless_locked(path, target):  # As on Windows, while a spreadsheet has it open.
        if path == Path("out/tables/overview.csv").resolve():
            raise PermissionError("overview.csv is in use")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", rename_unless_locked)
    finished = command("run", "two-players", "--out", "out", "--overwrite", "--no-report")
    assert "in use" in finished.err and "out-2" in finished.err
    assert read_tree("out") == original_files and reticent.load("out-2").converged


def test_undeletable_old_file_does_not_fail_the_save(command, original_files, monkeypatch):
    unlink = Path.unlink

    def unlink_unless_locked(path, **options):
        if path.name == "overview.csv":
            raise PermissionError("overview.csv is in use")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink_unless_locked)
    assert command("run", "two-players", "--out", "out", "--overwrite", "--no-report").status == 0
    assert reticent.load("out").converged and not Path("out-2").exists()
    assert list(read_tree("out-earlier-1")) == [Path("out-earlier-1/tables/overview.csv")]


@pytest.mark.slow
def test_run_of_a_comparison_cannot_be_overwritten_separately(command):
    reticent.compare("two-players", out="out", report=False)
    before = read_tree("out")
    finished = command("run", "two-players", "--out", "out/two-players", "--overwrite")
    assert finished.status == 2 and "belongs to the results in" in finished.err
    assert read_tree("out") == before


def test_empty_directory_is_filled_and_not_replaced(command):
    (out := Path("out")).mkdir()
    before = out.stat().st_ino
    assert command("run", "two-players", "--out", out, "--no-report").status == 0
    assert out.stat().st_ino == before and reticent.load(out).converged


@pytest.mark.slow
@pytest.mark.parametrize(
    "renderer", ["matplotlib.figure.Figure.savefig", "reticent.reporting.export.to_latex"]
)
def test_rendering_error_does_not_discard_the_results(command, monkeypatch, renderer):
    monkeypatch.setattr(renderer, lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        reticent.run("two-players", out="out")
    assert reticent.load("out").converged


@pytest.mark.slow
def test_scenario_may_have_a_reserved_directory_name(command):
    names = ["audit", "tables", "Figures", "NUL"]
    scenarios = [
        reticent.load_scenario(FORMAT_1 / "scenario.toml", {"name": name, "mode": "selfish"})
        for name in names
    ]
    reticent.compare(scenarios, out="out", report=False)
    assert command("audit", "out", "--no-report").status == 0
    assert command("audit", "out", "--out", "out/audit_", "--overwrite").status == 2
    assert [run.name for run in reticent.load("out").parts.values()] == names


@pytest.mark.parametrize("format_1", [False, True])
@pytest.mark.parametrize("name", ["agents.parquet", "scenario.toml", "summary.json"])
@pytest.mark.parametrize("corrupt", [Path.unlink, lambda path: path.write_text("{}")])
def test_error_names_the_missing_or_corrupt_file(command, format_1, name, corrupt):
    shutil.copytree(FORMAT_1, "r")
    if not format_1:
        reticent.save(reticent.load("r"), "r", overwrite=True, report=False)
    corrupt(Path("r", name))
    for subcommand in "audit", "report":
        finished = command(subcommand, "r")
        assert finished.status == 2 and name in finished.err


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_signal_while_saving_keeps_the_old_results(original_files, name):
    def restore_sigint_handler():  # A background job inherits an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with start_process(
        "run", "two-players", "--out", "out", "--overwrite", preexec_fn=restore_sigint_handler
    ) as process:
        next(line for line in process.stderr if "Rendering the report" in line)
        process.send_signal(getattr(signal, name))
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert read_tree("out" if name == "SIGKILL" else ".") == original_files


@pytest.mark.slow
@posix_only
def test_full_disk_keeps_the_old_results(original_files):
    import resource

    def set_file_size_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    with start_process(
        "run", "two-players", "--out", "out", "--overwrite", preexec_fn=set_file_size_limit
    ) as process:
        stderr = process.communicate()[1]
    assert process.returncode == 1
    assert "Traceback" not in stderr
    assert read_tree(".") == original_files


@pytest.mark.slow
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_every_format_loads_renders_audits_and_reruns(command, version):
    shutil.copytree(sample := FORMAT_1.with_name(f"format-{version}"), "saved")
    saved = reticent.load("saved")
    assert saved.summary["format"] == version
    for path in sample.glob("*.parquet"):
        pd.testing.assert_frame_equal(saved.tables[path.stem], pd.read_parquet(path))
    assert command("report", "saved").status == 0
    assert command("audit", "saved", "--no-report").status == 0
    assert reticent.run("saved/scenario.toml").summary["privacy"] == pytest.approx(
        saved.summary["privacy"], rel=1e-4
    )


def test_unknown_format_is_rejected_with_its_number(command, original_files):
    summary = Path("out/summary.json")
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"format": 7}))
    finished = command("report", "out")
    assert finished.status == 2
    assert "format 7" in finished.err
