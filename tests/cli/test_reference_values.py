"""Values on which two independent implementations agree, through the command line."""

import json

import pandas as pd
import pytest


@pytest.mark.parametrize("solver", ["cvxpy", "compiled"])
@pytest.mark.parametrize(
    ("mode", "declared", "disclosure"),
    [
        ("selfish", [3.20716, 3.41431, 2.17106, 2.37829], [0.21457, 1.07366]),
        ("coalition", [3.00000, 3.37715, 2.44156, 2.22062], [0.14224, 0.91929]),
    ],
)
def test_two_players(command, solver, mode, declared, disclosure):
    settings = [f"mode={mode}", f"run.solver={solver}"]
    result = command("run", "two-players", "--out", "out", "--no-report", settings=settings)
    assert result.status == 0
    table = pd.read_parquet("out/declared.parquet")
    assert list(table["user"] + table["item"]) == ["1A", "1B", "2B", "2C"]
    assert list(table["declared"]) == pytest.approx(declared, abs=1e-4)
    assert list(pd.read_parquet("out/agents.parquet")["disclosure"]) == pytest.approx(
        disclosure, abs=1e-4
    )


REFERENCE = [
    "server.history=training",
    "data.test=0",
    "users.neutral=midpoint",
    "run.precision=1e-7",
]
PAPER = ["server.recommender=paper", "server.shrinkage=0", "users.tolerance=2"]
PAIRS = json.dumps([[str(user), str(user + 1)] for user in range(1, 100, 2)])


def run_selfish(command, data, settings):
    result = command(
        "run", "selfish", "--data", data, "--out", "out", "--no-report", "--json", settings=settings
    )
    assert result.status == 0
    return json.loads(result.out)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], (70.5002, 43.5268, 238.466)),
        (["users.tolerance=0.5"], (118.2362, 10.8751, 382.347)),
        (["mode=exchange", f"cooperation.groups={PAIRS}"], (78.5473, 46.3600, 269.777)),
        ([*PAPER, "users.tolerance=0.1"], (160.3186, 0.57975, 534.000)),
        (PAPER, (164.1442, 0, 534.000)),
        ([*PAPER, "users.distortion=sum"], (60.9093, 65.6354, 229.461)),
        (
            [*PAPER, "users.distortion=sum", "server.similarity=euclidean"],
            (64.9512, 61.0735, 271.440),
        ),
        (
            [*PAPER, "server.recommender=weighted", "users.tolerance=0.5"],
            (105.0546, 20.2185, 352.963),
        ),
    ],
)
@pytest.mark.slow
def test_movielens(command, real_data, settings, expected):
    summary = run_selfish(command, real_data / "ml-100k", REFERENCE + settings)
    first = pd.read_parquet("out/agents.parquet").set_index("user").loc["1", "privacy"]
    assert summary["players"] == 943
    assert (summary["privacy"], summary["disclosure"], first) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_movielens_with_its_own_split(command, real_data):
    directory = real_data / "ml-100k"
    summary = run_selfish(
        command, directory / "u1.base", [*REFERENCE, f"data.test={directory / 'u1.test'}"]
    )
    values = [summary[name] for name in ("privacy", "mae", "rmse")]
    values += [summary["truthful"][name] for name in ("mae", "rmse")]
    assert values == pytest.approx([56.2834, 0.82331, 1.01074, 0.74138, 0.93795], rel=1e-4)


@pytest.mark.parametrize(
    ("recommender", "max_mae"), [("calibrated", 0.735), ("factorization", 0.73)]
)
@pytest.mark.slow
def test_truthful_accuracy(command, real_data, recommender, max_mae):
    settings = ["server.history=training", f"server.recommender={recommender}"]
    assert run_selfish(command, real_data / "ml-100k", settings)["truthful"]["mae"] <= max_mae


@pytest.mark.parametrize("name", ["hetrec2011-part", "filmtrust", "ml-latest-small", "epinions"])
@pytest.mark.slow
def test_other_data_sets_converge(command, real_data, name):
    summary = run_selfish(command, real_data / name, [])
    assert max(summary["certificate"]["gap"], summary["certificate"]["violation"]) <= 1e-4
    assert summary["truthful"]["mae"] < 0.85
    assert summary["solver"] == "cvxpy" or summary["solver_check"]["difference"] < 1e-7
