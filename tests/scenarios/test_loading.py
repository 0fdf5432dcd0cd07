"""Loading scenario files: strict validation, path resolution, overrides and pairing."""

import numpy as np
import pytest
from scipy.sparse import dok_array

from reticent import InputError, load_scenario
from reticent.core.streams import create_rng
from reticent.scenarios.loading import parse_overrides
from reticent.scenarios.pairing import add_baselines, align_scenarios
from reticent.scenarios.writing import format_scenario


@pytest.fixture
def path(tmp_path):
    return tmp_path / "custom.toml"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[users]\ntolerence = 1", "Did you mean 'users.tolerance'"),
        ("tolerance = 1", "Did you mean 'users.tolerance'"),
        ("[user]\ntolerance = 1", "Did you mean 'users.tolerance'"),
        ("[users.types.a]\nshar = 1", "Did you mean 'users.types.a.share'"),
        ("[users.types.a]\nneutral = 3", "either `share` or `ids`"),
        ("[users.types]\na.share = 0.6\nb.share = 0.6", "more than 1"),
        ("[users]\ntolerance = -1", "users.tolerance should be"),
        ("[users]\ntolerance = nan", "users.tolerance should be"),
        ("[users]\ntolerance = {log-uniform = [0, 1]}", "users.tolerance should be"),
        ("[users]\ntolerance = 0,5", "line 2.*decimal point"),
        ("[users]\ntolerance =", "end of document"),
        ("[server]\nrecommender = 'calibrate'", "Did you mean 'calibrated'"),
        ("[server]\nsimilarity = 'pearsons'", "Did you mean 'pearson'"),
        ("[run]\nmax_rounds = true", "run.max_rounds should be a valid integer"),
        ("[run]\norder = 'random'\n[server]\nprotocol = 'masked'", "individual declarations"),
        ("[data]\ntest = 1", "below 1"),
        ("users = 3", "should be a table"),
        ("[cooperation]\ngroups = [['1']]", "two or more"),
        ("[users]\nneutral = 'python:custom'", "pass it again from Python"),
    ],
)
def test_invalid_file_error_names_file_and_cause(path, text, message):
    path.write_text(text)
    with pytest.raises(InputError, match=f"custom.toml.*{message}"):
        load_scenario(path)


@pytest.mark.parametrize(
    "line", ["max_rounds~= 5", "max~rounds = 5", "~max_rounds = 5", "max_rounds =~5", "[users~]"]
)
@pytest.mark.parametrize(
    ("character", "cause"),
    [("\xa0", r"a non-breaking space \(U\+00A0\)"), ("\u200b", r"an invisible .* \(U\+200B\)")],
)
def test_non_ascii_space_error_names_character_and_line(path, line, character, cause):
    path.write_text(f"seed = 1\n[run]\n{line}\n".replace("~", character), encoding="utf-8")
    with pytest.raises(InputError, match=f"line 3, column {line.index('~') + 1} has {cause}"):
        load_scenario(path)


def test_non_breaking_space_is_valid_in_strings_and_comments(path):
    path.write_text('name = "a\xa0b"  # c\xa0d', encoding="utf-8")
    assert load_scenario(path).name == "a\xa0b"


def test_bom_and_crlf_are_accepted_and_utf16_is_refused(path):
    path.write_bytes('name = "Zoë"\r\n\r\nseed = 4\r\n'.encode("utf-8-sig"))
    assert load_scenario(path) == load_scenario({"name": "Zoë", "seed": 4})
    path.write_text("seed = 4", encoding="utf-16")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        load_scenario(path)


def test_empty_file_is_refused(path):
    path.write_text("# Only a comment.\n")
    with pytest.raises(InputError, match="sets nothing"):
        load_scenario(path)


def test_paths_are_relative_to_file_and_overrides_to_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/s.toml").write_text("[data]\nsource = 'ratings.csv'\ntest = 'test.csv'")
    (tmp_path / "ratings.csv").touch()
    data = load_scenario("inner/s.toml", {"data.source": "ratings.csv"}).data
    assert (data.source, data.test) == (tmp_path / "ratings.csv", tmp_path / "inner/test.csv")


def test_overrides_parse_as_toml_or_else_as_strings():
    assignments = ["a=1e-3", "b=paper", "c=[['1', '2']]", "d = my file.csv", "e=x=y"]
    expected = {"a": 0.001, "b": "paper", "c": [["1", "2"]], "d": "my file.csv", "e": "x=y"}
    assert parse_overrides(assignments) == expected


def test_numpy_values_are_converted():
    scenario = load_scenario({"seed": np.int64(3), "cooperation.groups": np.array([[1, 2]])})
    assert (scenario.seed, scenario.cooperation.groups) == (3, (("1", "2"),))


def test_dok_array_is_data_and_not_a_table_of_keys():
    matrix = dok_array(np.eye(2))
    assert load_scenario({"data": {"source": matrix}}).data.source.data is matrix
    assert load_scenario("selfish", {"data.source": matrix}).data.source.data is matrix


def test_user_type_still_inherits_after_saving(path):
    users = {"tolerance": 0.3, "types": {"a": {"share": 0.5, "neutral": 2}}}
    path.write_text(format_scenario(load_scenario({"users": users})))
    behaviour = load_scenario(path, {"users.tolerance": 0.7}).users.get_behaviour("a")
    assert (behaviour.tolerance, behaviour.neutral) == (0.7, 2)


def test_aligned_scenarios_share_data_and_conflicts_are_refused():
    seeded = load_scenario({"seed": 3})
    first, second = align_scenarios([seeded, load_scenario({"data.players": 9})])
    assert (first.data.players, second.seed, second.name) == (9, 3, "scenario-2")
    with pytest.raises(InputError, match="disagree on seed"):
        align_scenarios([seeded, load_scenario({"seed": 4})])


def test_baseline_of_cooperative_scenario_is_its_selfish_counterpart():
    looser = load_scenario("exchange", {"users.tolerance": 1, "name": "looser"})
    played, baselines = add_baselines([load_scenario("selfish"), load_scenario("exchange"), looser])
    assert (baselines["exchange"], baselines["looser"]) == ("selfish", "looser-selfish")
    assert (played[2].mode, played[2].users.tolerance) == ("selfish", 1)


def test_random_streams_are_reproducible_and_distinct():
    keys = [(0, "a"), (0, "a"), (1, "a"), (0, "b"), (0, "a", 1)]
    draws = [create_rng(*key).random() for key in keys]
    assert draws[0] == draws[1]
    assert len(set(draws)) == 4
