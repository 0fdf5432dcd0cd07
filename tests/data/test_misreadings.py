"""Tables that parse as ratings but mean something else, and the keys that resolve them."""

import bz2
import gzip
import json

import numpy as np
import pytest
from scipy import sparse

import reticent
from reticent import InputError
from reticent.core import memory

TINY = {"server.history": "training", "data.test": 0}


def format_csv(rows, header="user,item,rating\n"):
    return header + "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(("sentinel", "count"), [(-1, 6), (99, 2), (0, 200), ("?", 3)])
def test_sentinel_rating_is_refused_unless_listed_as_missing(
    sentinel, count, read_data, write_file
):
    values = [1, 2, *[5, 6, 7, 8, 9, 10] * 8, *[sentinel] * count]
    file = write_file(format_csv((n % 7, n, value) for n, value in enumerate(values)))
    with pytest.raises(InputError, match=r"line 52.*data\.missing"):
        read_data(file)
    with pytest.raises(InputError, match=r"data\.missing"):
        read_data(file, scale=[1, 10])
    source = read_data(file, missing=[sentinel])
    assert (len(source.ratings), source.scale) == (50, (1, 10))


@pytest.mark.parametrize("levels", [[-1, 0, 1], [-2, -1, 0, 1, 2], range(11), range(0, 101, 5)])
def test_common_scales_are_accepted(levels, read_data, write_file):
    file = write_file(format_csv((n % 7, n, value) for n, value in enumerate(list(levels) * 9)))
    assert read_data(file).scale == (min(levels), max(levels))


def test_swapped_user_and_item_columns_are_refused(read_data, write_file):
    file = write_file(
        format_csv(((f"B{n % 3}", f"A{n}", n % 5 + 1, 1500000000 + n) for n in range(30)), "")
    )
    with pytest.raises(InputError, match=r"swapped.*data\.columns"):
        read_data(file)
    assert len(read_data(file, columns=[2, 1, 3]).users) == 30
    assert len(read_data(file, columns=[1, 2, 3]).users) == 3


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "utf-16"])
@pytest.mark.slow
def test_encoding_applies_to_every_file(encoding, write_file):
    file = write_file("user;item;rating\nZoë;10;4\nZoë;11;3\n2;10;5\n2;12é;2\n".encode(encoding))
    with pytest.raises(InputError, match=r"data\.encoding"):
        reticent.run(TINY, data=file)
    weights = write_file("Zoë;2\n".encode(encoding), "weights.csv")
    keys = {"data.encoding": encoding, "server.recommender": "weighted", "server.weights": weights}
    results = reticent.run(TINY | keys, data=file)
    assert list(results.agents["user"]) == ["2", "Zoë"] and "12é" in set(results.items["item"])


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lambda data: bz2.compress(data, 1)])
@pytest.mark.parametrize(
    ("keys", "extra_fields"),
    [
        (("reviewerID", "asin", "overall"), {"vote": "2", "reviewerName": "A", "style": {"a": 1}}),
        (("user_id", "parent_asin", "rating"), {"asin": "x", "title": "Good", "images": []}),
        (("user_id", "business_id", "stars"), {"review_id": "r", "text": 'a,\n"b"'}),
    ],
)
def test_json_lines_are_read_as_published(
    compress, keys, extra_fields, read_data, write_file, to_dict
):
    rows = [("U0", "007", 1.0), ("U0", "P1", 2.5), (12, "007", 5)]
    lines = [json.dumps(extra_fields | dict(zip(keys, row, strict=True))) for row in rows]
    source = read_data(write_file(compress("\n".join([*lines, "", ""]).encode()), "reviews"))
    assert to_dict(source) == {(str(user), item): value for user, item, value in rows}
    with pytest.raises(InputError, match="line 4: JSON Lines"):
        read_data(write_file("\n".join([*lines, lines[0][:-3]])))


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.coo_matrix, sparse.dok_array])
@pytest.mark.slow
def test_a_sparse_matrix_is_users_by_items(kind, tmp_path):
    matrix = kind(np.array([[4, 5, 0], [0, 1, 2]]))
    reticent.compare([TINY, TINY], data=matrix, out=tmp_path / "out", report=False)
    replayed = reticent.run(tmp_path / "out/scenario/scenario.toml").private
    rows = [["0", "0", 4], ["0", "1", 5], ["1", "1", 1], ["1", "2", 2]]
    assert replayed[["user", "item", "private"]].to_numpy().tolist() == rows


def test_file_names_alone_do_not_identify_a_known_set(read_data, write_file):
    write_file("1::1111\n2::2222\n", "other/users.dat")
    write_file("001::Film (2001)::Drama\n", "other/movies.dat")
    source = read_data(
        write_file("1::001::0::13650\n2::001::10::13650\n", "other/ratings.dat").parent
    )
    assert (source.scale, source.attributes) == ((0, 10), None)


@pytest.mark.parametrize("values", [[1] * 20, [4] * 20, [1, 1, 1, 2, 2, 3, 5, 40, 900, 100_000]])
def test_constant_values_and_counts_are_refused_as_ratings(values, write_file):
    file = write_file(format_csv((n % 4, n, value) for n, value in enumerate(values)))
    with pytest.raises(InputError, match="views"):
        reticent.run(TINY, data=file)


@pytest.mark.slow
def test_trust_edges_between_non_raters_are_counted():
    users = ["ann", "bob", "cat", "dan"]
    rows = [[user, item, 1 + n * item % 5] for n, user in enumerate(users) for item in range(6)]
    edges = [["ann", "bob"], ["Ann", "Cat"], ["Bob", "Dan"], ["Cat", "Dan"], ["Dan", "Ann"]]
    findings = " ".join(reticent.run("trust", data=rows, overrides={"data.trust": edges}).findings)
    assert "1 of 5 trust edges join" in findings and "4 ids in data.trust differ" in findings


@pytest.mark.slow
def test_held_out_ratings_that_are_not_scored_are_counted():
    rows = [[user, item, 1 + user * item % 5] for user in range(4) for item in range(3)]
    test = [[0, 3, 5], *([f"new{n}", 0, 2] for n in range(19))]
    results = reticent.run(TINY | {"data.test": test}, data=rows)
    assert results.summary["scored"] == 1
    expected = "1 of 20 held-out ratings are scored: 19 are by users with no training rating."
    assert expected in results.findings


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("4:memory:/job", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_cgroup_memory_limit_refuses_synthetic_data_early(
    line, file, read_data, tmp_path, monkeypatch
):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("2000000000\n")
    (tmp_path / "cgroup").write_text(f"{line}\n")
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_free_memory() < 2e9
    with pytest.raises(InputError, match=r"GB of memory.*data\.synthetic"):
        read_data("synthetic", synthetic={"users": 10**6, "items": 10**4, "ratings": 10**8})
