"""Saved results contain exactly the inputs that ran, and replay them or report why they cannot."""

import json
import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from small_games import build_settings, generate_ratings

import reticent
from reticent.storage import directory

SAVED = Path(__file__).parents[1] / "saved"
RATINGS = generate_ratings(0, users=30, items=15)
QUIET = {"report": False, "verbose": False}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_tree(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["new", "format-1", "format-2"])
def test_overwrite_keeps_copies_and_edits(command, origin):
    if origin == "new":
        command("run", SAVED / "format-2/scenario.toml", "--out", "r", "--no-report")
    else:
        shutil.copytree(SAVED / origin, "r")
    assert command("audit", "r").status == 0
    shutil.copy("r/figures/convergence.png", "r/figures/for-paper.png")
    shutil.copytree("r/audit", "r/audit-backup")
    edited_report = Path("r/report.html").read_bytes() + b"<p>My remark</p>"
    Path("r/report.html").write_bytes(edited_report)
    Path("r/tables/overview.md").write_text("edited")
    backup = read_tree("r/audit-backup")

    assert command("run", "two-players", "--out", "r", "--overwrite").status == 0
    assert Path("r/figures/for-paper.png").exists() and not Path("r/audit").exists()
    assert read_tree("r/audit-backup") == backup
    assert Path("r-earlier-1/report.html").read_bytes() == edited_report
    assert Path("r-earlier-1/tables/overview.md").read_text() == "edited"


@pytest.mark.slow
def test_report_missing_from_an_old_manifest_is_backed_up(command):
    shutil.copytree(SAVED / "format-2", "r")
    Path("r/figures").mkdir()
    for name in "report.html", "figures/convergence.png", "figures/for-paper.png":
        Path("r", name).write_text("old")
    assert command("report", "r").status == command("report", "r").status == 0
    assert {path.name for path in read_tree("r-earlier-1")} == {"report.html", "convergence.png"}
    assert Path("r/figures/for-paper.png").exists() and not Path("r-earlier-2").exists()


@pytest.mark.parametrize("columns", [None, ["user", "item", "rating"], [3, 4, 5]])
def test_unused_columns_are_not_saved(columns):
    ratings = RATINGS.assign(timestamp=1234567890, address="x@example.org")
    ratings = ratings.set_index("address")[["timestamp", "user", "item", "rating"]]
    users = [str(user) for user in range(30)]
    private = {"email": [f"{user}@example.org" for user in users]}
    settings = {
        "data__columns": columns,
        "data__attributes": pd.DataFrame({"user": users, "gender": ["F", "M"] * 15, **private}),
        "server__weights": pd.DataFrame({"user": users, **private, "weight": range(1, 31)}),
        "trust__user_privacy": pd.DataFrame(private),
        "server__recommender": "weighted",
    }
    results = reticent.run(build_settings(**settings), data=ratings, out="r", **QUIET)
    for path in Path("r").rglob("*.parquet"):
        text = pd.read_parquet(path).to_csv()
        assert not any(word in text for word in ("example.org", "email", "1234567890")), path
    replayed = reticent.run("r/scenario.toml", verbose=False)
    assert replayed.declared.equals(results.declared)
    assert list(replayed.attributes) == ["user", "gender"]


def test_saved_input_ignores_later_changes_to_the_frame():
    ratings = RATINGS.copy()
    results = reticent.run(build_settings(), data=ratings, verbose=False)
    ratings.loc[:, "rating"] = 1.0
    reticent.save(results, "r", report=False)
    assert reticent.run("r/scenario.toml", verbose=False).declared.equals(results.declared)


@posix_only
def test_tables_are_readable_only_by_their_owner():
    reticent.run(build_settings(), data=RATINGS, out="r", **QUIET)
    paths = [*Path("r").rglob("*.parquet"), Path("r/scenario.toml")]
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o600}


@posix_only
@pytest.mark.parametrize(
    "unreadable_path", ["d", "d/ratings.csv", "d/custom.toml", "d/r/summary.json"]
)
def test_unreadable_file_is_reported_as_a_permission_error(example_results, unreadable_path):
    Path("d").mkdir()
    RATINGS.to_csv("d/ratings.csv", index=False)
    Path("d/custom.toml").write_text('data.source = "ratings.csv"')
    reticent.save(example_results, "d/r", report=False)
    Path(unreadable_path).chmod(0)
    user_id = os.geteuid()
    os.seteuid(user_id or 65534)  # Permissions do not bind root.
    try:
        with pytest.raises(reticent.InputError, match="permission is denied"):
            reticent.load_scenario("d/custom.toml")
            reticent.load("d/r")
    finally:
        os.seteuid(user_id)
        Path(unreadable_path).chmod(0o700)


def test_loaded_results_never_mix_with_their_replacement(example_results):
    reticent.save(example_results, "r", report=False)
    loaded = reticent.load("r")
    reticent.run("two-players", overrides={"users.tolerance": 1}, out="r", overwrite=True, **QUIET)
    with pytest.raises(reticent.InputError, match="replaced after these results were loaded"):
        _ = loaded.agents


def test_overwrite_during_load_is_detected(example_results, monkeypatch):
    reticent.save(example_results, "r", report=False)
    read_manifest = directory.read_manifest

    def overwrite_then_read(path):
        reticent.save(example_results, "r", overwrite=True, report=False)
        return read_manifest(path)

    monkeypatch.setattr(directory, "read_manifest", overwrite_then_read)
    with pytest.raises(reticent.InputError, match="replaced after these results were loaded"):
        reticent.load("r")


def test_loading_warns_about_an_edited_scenario(example_results, caplog):
    reticent.save(example_results, "r", report=False)
    reticent.load("r")
    assert "edited after saving" not in caplog.text
    with Path("r/scenario.toml").open("a") as file:
        file.write("# edited\n")
    reticent.load("r")
    assert "edited after saving" in caplog.text


def test_custom_module_in_the_output_directory_is_never_deleted(example_results, monkeypatch):
    reticent.save(example_results, "r", report=False)
    source = "def declare(ratings, knowledge, rng):\n    return ratings.values\n"
    Path("r/resident.py").write_text(source)
    with monkeypatch.context() as patch:
        patch.chdir("r")
        settings = build_settings(users__strategy="resident:declare", users__corrected=False)
        reticent.run(settings, data=RATINGS, out=".", overwrite=True, **QUIET)
    reticent.save(reticent.load("r"), "copy", report=False)
    reticent.save(example_results, "r", overwrite=True, report=False)
    assert Path("r/resident.py").read_text() == Path("copy/resident.py").read_text() == source


def test_edited_module_runs_and_is_saved(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    Path("edited.py").write_text(
        "import edited_value\n"
        "def declare(ratings, knowledge, rng):\n"
        "    return ratings.values.clip(edited_value.VALUE, edited_value.VALUE)\n"
    )
    settings = build_settings(users__strategy="edited:declare", users__corrected=False)
    runs = {}
    for value in 2, 3:
        Path("edited_value.py").write_text(f"VALUE = {value}")
        runs[value] = reticent.run(settings, data=RATINGS, verbose=False)
    for value, results in runs.items():
        reticent.save(results, f"r{value}", report=False)
        assert set(results.declared["declared"]) == {value}
        assert Path(f"r{value}/edited_value.py").read_text() == f"VALUE = {value}"


@pytest.mark.parametrize(("version", "protocol"), [(1, "open"), (2, "auto")])
def test_edited_scenario_keeps_its_format(version, protocol):
    lines = (SAVED / f"format-{version}/scenario.toml").read_text().splitlines()
    text = "\n".join(line for line in lines if not line.startswith(("protocol", "bounds")))
    Path("custom.toml").write_text(text.replace("[users]", '[users]\nbounds = "scale"'))
    assert reticent.load_scenario("custom.toml").server.protocol == protocol


def test_nested_override_keeps_other_keys():
    overrides = {"cooperation": {"slack": 2}, "users": {"tolerance": {"uniform": [0, 1]}}}
    scenario = reticent.load_scenario("pact", overrides)
    assert (scenario.cooperation.slack, scenario.cooperation.share) == (2, 1)
    assert scenario.users.bounds == "scale"
    other = reticent.load_scenario(scenario, {"users": {"tolerance": {"log-uniform": [1, 2]}}})
    assert other.users.tolerance == {"log-uniform": (1, 2)}


@pytest.mark.parametrize("key", ["data.source", "server.weights"])
def test_replay_on_changed_input_is_refused_until_passed_again(key):
    files = {"data.source": Path("ratings.csv"), "server.weights": Path("weights.csv")}
    RATINGS.to_csv(files["data.source"], index=False)
    files["server.weights"].write_text("user,weight\n1,2\n")
    reticent.run(build_settings() | files, out="r", **QUIET)
    assert reticent.run("r/scenario.toml", verbose=False).converged
    with files[key].open("a") as file:
        file.write("99,1,3\n" if key == "data.source" else "2,3\n")
    with pytest.raises(reticent.InputError, match="has changed since"):
        reticent.run("r/scenario.toml", overrides={"data.players": 9}, verbose=False)
    assert reticent.run("r/scenario.toml", overrides={key: files[key]}, verbose=False).converged


def test_input_changed_between_run_and_save_is_detected_on_replay():
    Path("weights.csv").write_text("user,weight\n1,2\n")
    settings = build_settings() | {"server.weights": "weights.csv"}
    results = reticent.run(settings, data=RATINGS, verbose=False)
    Path("weights.csv").write_text("user,weight\n1,3\n")
    reticent.save(results, "r", report=False)
    with pytest.raises(reticent.InputError, match="has changed since"):
        reticent.run("r/scenario.toml", verbose=False)


@pytest.mark.slow
@pytest.mark.parametrize("data", [RATINGS, "./ml-100k"], ids=["frame", "file"])
def test_study_reruns_from_its_directory(data):
    RATINGS.to_csv("ml-100k", index=False)
    renamed = {"name": "fours", "base": "exchange", "grid": {"cooperation.size": [3, 4]}}
    study = {"scenarios": ["selfish", renamed], "replicates": 2, "settings": build_settings()}
    study["grid"] = {"users.tolerance": ["0.1 on 1-5", {"uniform": [0, 0.1]}]}
    results = reticent.sweep(study, data=data, workers=1, out="s", **QUIET)
    rerun = reticent.sweep("s/study.toml", workers=1, verbose=False)
    pd.testing.assert_frame_equal(rerun.runs, results.runs)
    for source in results, "s":
        single = reticent.rerun(source, 11, verbose=False)
        assert (single.name, single.summary["privacy"]) == ("fours", results.runs["privacy"][11])
    if isinstance(data, str):
        summary = json.loads(Path("s/summary.json").read_text())
        assert summary["settings"]["fours"]["data.source"] == "…/ml-100k"
        RATINGS[1:].to_csv("ml-100k", index=False)
        with pytest.raises(reticent.InputError, match="has changed since"):
            reticent.sweep("s/study.toml", workers=1, verbose=False)
