"""Loading a study, and expanding its grids into conditions."""

import numpy as np
import pytest

from reticent import InputError, shipped_studies
from reticent.experiments.design import build_design, derive_replicate_seed
from reticent.scenarios.study import load_study


def build_conditions(study, overrides=None):
    return build_design(load_study(study, overrides)).conditions


@pytest.mark.parametrize("name", shipped_studies())
def test_shipped_studies_are_valid_and_have_intervals(name):
    design = build_design(load_study(name))
    assert design.study.options.replicates > 1
    assert len(design.conditions) > 1


def test_later_settings_take_precedence():
    study = {
        "scenarios": ["paper", {"base": "paper", "name": "custom", "server": {"shrinkage": 2}}],
        "settings": {"server.shrinkage": 1, "server.top": 3},
        "grid": {"server.top": [4, 5], "users.tolerance": [0.2, 0.3]},
    }
    conditions = build_conditions(study, {"users.tolerance": 0.9})
    assert [(c.scenario.server.shrinkage, c.scenario.server.top) for c in conditions] == [
        (1, 4),
        (1, 5),
        (2, 4),
        (2, 5),
    ]
    assert {(c.scenario.users.tolerance, c.scenario.server.recommender) for c in conditions} == {
        (0.9, "paper")
    }


def test_overrides_reach_the_study_itself():
    study = load_study("tolerance", {"replicates": 3, "grid.users.tolerance": np.array([1, 2])})
    assert study.run_count == 3 * 2 * 3


def test_a_scenario_may_have_its_own_grid(tmp_path):
    file = tmp_path / "grids.toml"
    file.write_text(
        """
        baseline_at = {users.tolerance = 0.1}
        [[scenarios]]
        base = "selfish"
        grid.users.tolerance = [0.01, 0.1]
        [[scenarios]]
        name = "noise"
        users.strategy = "noise"
        grid = {"users.noise" = [1, 2, 3]}
        """
    )
    design = build_design(load_study(file))
    assert design.grid_keys == ["users.tolerance", "users.noise"]
    assert design.baselines == [1, None, 1, 1, 1]
    assert len({c.scenario.data for c in design.conditions}) == 1


def test_each_scenario_may_have_its_own_baseline():
    study = {"scenarios": ["paper", "selfish", "exchange", "trust"], "settings": {"data.test": 0.2}}
    assert build_design(load_study(study)).baselines == [None, 0, 0, None]
    chosen = study | {"baseline": {"exchange": "selfish"}}
    assert build_design(load_study(chosen)).baselines == [None, 0, 1, None]


def test_paths_are_relative_to_the_study(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    for directory in home, tmp_path:
        for name in "ratings.csv", "rho.csv":
            (directory / name).touch()
    (home / "mine.toml").write_text("seed = 3")
    (home / "study.toml").write_text(
        'scenarios = ["mine.toml"]\nsettings.data.source = "ratings.csv"\n'
        'grid.server.similarity = ["pearson", "rho.csv"]'
    )
    monkeypatch.chdir(tmp_path)
    first, second = build_conditions("home/study.toml")
    assert (first.scenario.seed, first.scenario.data.source) == (3, home / "ratings.csv")
    assert second.scenario.server.similarity == home / "rho.csv"
    assert second.point == {"server.similarity": "rho.csv"}
    overridden = build_conditions("home/study.toml", {"data.source": "ratings.csv"})
    assert overridden[0].scenario.data.source == tmp_path / "ratings.csv"


def test_neighbouring_seeds_share_no_replicate():
    seeds = [
        derive_replicate_seed(seed, replicate) for seed in range(20) for replicate in range(20)
    ]
    assert len(set(seeds)) == 400
    assert seeds[20] == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"replicate": 3}, "Did you mean 'replicates'"),
        ({"replicates": 0}, "replicates should be"),
        ({"scenarios": []}, "needs scenarios"),
        ({"scenarios": [3]}, "a name, a file or a table"),
        ({"scenarios": ["selfsh"]}, "Did you mean 'selfish'"),
        ({"scenarios": ["selfish", "selfish"]}, "2 scenarios are called"),
        ({"baseline": "selfis"}, "Did you mean 'selfish'"),
        ({"baseline_at": {"users.noise": 1}}, "does not vary"),
        ({"grid": {"users.noise": [1]}, "baseline_at": {"users.noise": 2}}, "not in the grid"),
        ({"grid": {"users.tolerence": [1]}}, "Did you mean 'users.tolerance'"),
        ({"grid": {"users.tolerance": [0.1, -1]}}, "users.tolerance should be"),
        ({"grid": {"users.neutral": ["random", "rondom"]}}, "Did you mean 'random'"),
        ({"grid": {"users.tolerance": 0.1}}, "should list values"),
        ({"grid": {"users.tolerance": []}}, "should list values"),
        ({"grid": {"users.tolerance": [1, 1.0]}}, "more than once"),
        ({"grid": {"name": ["a"]}}, "cannot vary `name`"),
        ({"grid": {"seed": range(10**12)}}, "100,000"),
        ({"grid": dict.fromkeys(("seed", "run.starts", "server.top"), range(1, 10**4))}, "limit"),
        ({"scenarios": [{"grid": {"seed": [1]}}], "grid": {"seed": [2]}}, "and in that of"),
        ({"settings": {"server.weights": "absent.csv"}}, "absent.csv is not a file"),
    ],
)
def test_an_invalid_study_is_rejected_and_writes_nothing(keys, message, sweep, tmp_path):
    with pytest.raises(InputError, match=message):
        sweep({"scenarios": ["selfish"]} | keys, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())
