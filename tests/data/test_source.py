"""Repeats, held-out ratings, filters and the split."""

import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest

from reticent.core.errors import InputError
from reticent.data.source import split_source
from reticent.data.tables.columns import sort_ids
from reticent.scenarios.data import Data


def generate_rows(seed, count=300):
    rng = np.random.default_rng(seed)
    pairs = dict.fromkeys(zip(rng.geometric(0.05, count), rng.geometric(0.05, count), strict=True))
    return [(str(user), str(item), int(rng.integers(1, 6))) for user, item in pairs]


@pytest.mark.parametrize(
    "ids",
    [
        ["2", "007", "7", "10"],
        ["2", "007", "7", "10", "1" + "0" * 18, "9" * 19, "NA", "u2", "u10", "u10b"],
    ],
)
def test_ids_are_in_natural_order(ids):
    assert list(sort_ids(pd.Index(ids[::-1]), pd.Index(ids[:2]))) == ids


@pytest.mark.parametrize(("low", "high"), [(0, 10), (0.5, 4), (-10, 10)])
def test_the_scale_is_the_range_observed(low, high, read_data, write_file):
    source = read_data(write_file(f"1,1,{low}\n1,2,{high}\n"))
    assert source.scale == (low, high) == tuple(source.ratings.values)


def test_repeats_and_empty_ratings_are_counted_in_one_line(read_data, write_file, to_dict, log):
    source = read_data(write_file("u,i,1\nu,j,2\nu,i,5\nu,i,3\nv,i,\nu,j,NA\nw,k\n"))
    assert to_dict(source) == {("u", "i"): 3, ("u", "j"): 2}
    assert log.messages == [
        "Read table.csv (user = column 1, item = column 2, rating = column 3): "
        "1 users, 2 items, 2 ratings from 2 to 3.",
        "Rows skipped: 2 repeated (the latest is kept), 3 empty or not rated.",
    ]


@pytest.mark.parametrize(
    "times",
    [
        [1000, 999, 20],
        [1000.5, 1000.25, None],
        ["2024-02-01", "2024-01-31T23:00:00", ""],
        ["2024-01-01T09:00:00Z", "2024-01-01T10:00:00+02:00", "2023-12-31"],
        pd.to_datetime(["2024-02-01", "2024-01-02", None]),
        pd.to_datetime(["2024-02-01", "2024-01-02", "2001-01-01"]).tz_localize("Europe/Athens"),
        pd.to_datetime(["2024-02-01", "2024-01-02", "2001-01-01"]).date,
    ],
)
def test_time_column_decides_the_latest_rating(times, read_data, write_file, to_dict):
    table = pd.DataFrame({"user": 1, "item": 2, "rating": [4, 1, 2], "timestamp": times})
    for rows in (table, table.iloc[::-1]):
        for form in (
            rows,
            write_file(rows.to_csv(index=False)),
            write_file(rows.to_parquet(), "t.parquet"),
        ):
            assert to_dict(read_data(form)) == {("1", "2"): 4}


def test_times_are_not_parsed_unless_needed(read_data, write_file, to_dict):
    path = write_file("user,item,rating,date\n1,2,3,01/02/24\n1,2,3,02/01/24\n1,3,4,May 5\n")
    assert to_dict(read_data(path)) == {("1", "2"): 3, ("1", "3"): 4}


def test_held_out_file_adds_ids_and_never_leaks(read_data, to_dict, log):
    source = read_data([(1, "a", 2), (1, "b", 3)], test=[(1, "b", 4), (0, "c", 5)])
    dataset = split_source(source, Data(), seed=0)
    assert (list(dataset.users), list(dataset.items)) == (["0", "1"], ["a", "b", "c"])
    assert to_dict(dataset, dataset.train) == {("1", "a"): 2}
    assert to_dict(dataset, dataset.test) == {("1", "b"): 4, ("0", "c"): 5}
    assert dataset.scale == (2, 5)
    assert "1 also in the held-out file" in log.text


def test_empty_training_set_is_refused(read_data):
    rows = [(1, "a", 2), (1, "b", 3)]
    with pytest.raises(InputError, match="none is left"):
        read_data(rows, test=rows)
    with pytest.raises(InputError, match="holds out all 2"):
        split_source(read_data(rows), Data(test=0.9), seed=0)
    with pytest.raises(InputError, match="No ratings are left"):
        read_data(rows, min_user_ratings=3)


@pytest.mark.parametrize("seed", range(5))
def test_filters_give_the_maximal_k_core(seed, read_data, to_dict):
    rows = generate_rows(seed)
    kept = {(user, item): rating for user, item, rating in rows}
    for _ in rows:
        users, items = (Counter(pair[side] for pair in kept) for side in (0, 1))
        kept = {
            (u, i): rating for (u, i), rating in kept.items() if users[u] >= 4 and items[i] >= 3
        }
    source = read_data(rows, test=rows[:50], min_user_ratings=4, min_item_ratings=3)
    assert to_dict(source) == kept
    assert (set(source.users), set(source.items)) == (set(users), set(items))
    held_out = to_dict(source, source.ratings.select_entries(source.held_out))
    assert held_out.keys() == kept.keys() & {row[:2] for row in rows[:50]}


def test_filters_apply_to_side_tables(read_data):
    source = read_data(
        [("a", 0, 1), ("b", 1, 2), ("b", 2, 3), ("c", 1, 4), ("c", 2, 5)],
        min_user_ratings=2,
        trust=[("a", "b"), ("a", "x"), ("c", "b"), ("y", "c")],
        genres=[(0, "war"), (2, "drama")],
        attributes=[("user", "age"), ("a", 20), ("c", 40)],
    )
    assert source.genres.tolist() == [[False, False], [True, False]]
    assert source.attributes["age"].dropna().to_dict() == {"c": 40}
    assert [list(array) for array in source.trust] == [[1, 2], [0, 1], ["y"]]


def test_random_split_is_seeded_and_independent_of_row_order(read_data, to_dict):
    rows = generate_rows(0)

    def split_rows(rows, seed, share=0.25):
        dataset = split_source(read_data(rows), Data(test=share), seed)
        return to_dict(dataset, dataset.train), to_dict(dataset, dataset.test)

    train, test = split_rows(rows, seed=1)
    assert len(test) == round(len(rows) / 4) == len(rows) - len(train)
    assert train | test == to_dict(read_data(rows))
    assert split_rows(rows[::-1], seed=1) == (train, test) != split_rows(rows, seed=2)
    assert split_rows(rows, seed=1, share=0)[1] == {}


def test_digest_depends_on_ids_values_and_scale(read_data):
    sources = [
        read_data([("a", "bc", 1)]),
        read_data([("ab", "c", 1)]),
        read_data([("a", "bc", 2)]),
        read_data([("a", "bc", 1)], scale=[1, 5]),
    ]
    assert len({source.digest for source in sources}) == len(sources)


def test_digest_is_the_one_in_saved_scenarios(read_data):
    rows = [
        ("user", "item", "rating", "date"),
        (1, "a", 4, "2024-01-31T10:00:00.123"),
        (1, "b", 2, "2024-02-01T00:00:00.777"),
        (2, "a", 5, ""),
    ]
    side_tables = {
        "trust": [(1, 3)],
        "genres": [("a", "War")],
        "attributes": [("user", "age"), (1, 30)],
    }
    assert read_data(rows, split="time", **side_tables).digest.startswith("0a00cc1c407bc55d")


def test_source_unpickles_without_its_file(read_data, write_file, to_dict):
    path = write_file("1,2,3\n")
    packed = pickle.dumps(read_data(path, trust=[(1, 5)]))
    path.unlink()
    assert to_dict(pickle.loads(packed)) == {("1", "2"): 3}


@pytest.mark.slow
def test_reading_imports_no_solver_or_downloader():
    script = (
        "import sys;"
        "from reticent.data.source import Data, read_source; read_source(Data());"
        "sys.exit(bool({'numba', 'pooch', 'cvxpy'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
