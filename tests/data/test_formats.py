"""Every kind of table gives the same result however it was saved."""

import bz2
import csv
import gzip
import io
import lzma
import unicodedata
import zipfile
from compression import zstd

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reticent.data.relations import read_correlations, read_edges, read_user_values
from reticent.data.source import read_source
from reticent.data.tables import parsers
from reticent.scenarios.data import Data

RATINGS = [
    ("7", "10", 4.5),
    ("007", "2", 0.0),
    ("NA", "2", 3.0),
    ("Zoë", "31", 1.5),
    ("7", "2", 5.0),
]
TABLES = {
    "source": (("userId", "movieId", "rating"), RATINGS),
    "test": (("user", "item", "rating"), [("7", "31", 2.5), ("Zoë", "2", 1.0)]),
    "trust": (("truster", "trusted"), [("NA", "Zoë"), ("7", "007"), ("7", "900")]),
    "genres": (("item", "genres"), [("2", "Action|War"), ("10", "Drama"), ("31", "War")]),
    "attributes": (("user", "gender", "age"), [("7", "F", 20.5), ("Zoë", "M", 31.0)]),
    "correlations": (("item1", "item2", "correlation"), [("10", "2", 0.25), ("2", "31", 0.5)]),
    "edges": (("source", "target"), [("7", "NA"), ("Zoë", "007")]),
    "weights": (("user", "weight"), [("Zoë", 0.5), ("007", 2.0)]),
}


def compute_fingerprint(kind, table):
    if kind == "source":
        return read_source(Data(source=table)).digest
    if kind in Data.model_fields:
        return read_source(Data(source=RATINGS, **{kind: table})).digest
    base, table = read_source(Data(source=RATINGS)), Data(source=table).source
    if kind == "weights":
        return repr(read_user_values(table, base.users, "weights"))
    if kind == "edges":
        return repr(read_edges(table, base.users))
    return repr(read_correlations(table, base.items))


def format_text(header, rows, separator=",", cell=str, end="\n"):
    return "".join(separator.join(map(cell, row)) + end for row in [header, *rows] if row)


def build_zip(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/table.csv", content)
        archive.writestr("__MACOSX/export/._table.csv", b"\0\5")
        archive.writestr("README.txt", "About this table")
    return buffer.getvalue()


def build_frame(header, rows):
    return pd.DataFrame(rows, columns=header)


def build_workbook(header, rows):
    with pd.ExcelWriter(buffer := io.BytesIO()) as book:
        pd.DataFrame({"Notes": ["See the next sheet"]}).to_excel(book, sheet_name="About")
        build_frame(header, rows).to_excel(
            book, sheet_name="Data", index=False, startrow=2, startcol=1
        )
    return buffer.getvalue()


FORMATS = {
    "commas": format_text,
    "tabs": lambda *table: format_text(*table, "\t"),
    "decimal commas": lambda *table: format_text(
        *table, ";", lambda cell: str(cell).replace(".", ",")
    ),
    "double colons": lambda *table: format_text(*table, "::"),
    "runs of spaces": lambda *table: format_text(*table, " ", lambda cell: f"{cell:>14}", "  \n"),
    "quotes": lambda *table: format_text(*table, ",", lambda cell: f'"{cell}"'),
    "quotes and spaces": lambda *table: format_text(*table, ", ", lambda cell: f'"{cell}"'),
    "windows": lambda *table: "\ufeff" + format_text(*table, end="\r\n"),
    "old mac": lambda *table: format_text(*table, end="\r"),
    "decomposed accents": lambda *table: unicodedata.normalize("NFD", format_text(*table)),
    "no final line end": lambda *table: format_text(*table).rstrip(),
    "empty rows": lambda *table: format_text(*table, end="\n\n  \n") + ",,\n",
    "trailing separator": lambda *table: format_text(*table, end=",\n"),
    "title": lambda *table: "My export, March 2024\nRows: 5\n\n" + format_text(*table),
    "comments": lambda *table: "# made by a script\n# " + format_text(*table, " ") + "# the end\n",
    "concatenated": lambda header, rows: (
        format_text(header, rows[:1]) + format_text(header, rows[1:])
    ),
    "capitals": lambda header, rows: format_text([name.upper() for name in header], rows),
    "no header": lambda _, rows: format_text((), rows),
    "title and no header": lambda _, rows: "Export of March\n" + format_text((), rows, "\t"),
    "reversed columns": lambda header, rows: format_text(header[::-1], [row[::-1] for row in rows]),
    "reversed rows": lambda header, rows: format_text(header, rows[::-1]),
    "extra column": lambda header, rows: format_text(
        ("note", *header), [('"a,\nb"', *r) for r in rows]
    ),
    "saved index": lambda *table: build_frame(*table).to_csv(),
    "gzip": lambda *table: gzip.compress(format_text(*table).encode()),
    "bzip2": lambda *table: bz2.compress(format_text(*table).encode()),
    "xz": lambda *table: lzma.compress(format_text(*table).encode()),
    "zstd": lambda *table: zstd.compress(format_text(*table).encode()),
    "zip": lambda *table: build_zip(format_text(*table)),
    "parquet": lambda *table: build_frame(*table).to_parquet(),
    "xlsx": build_workbook,
}
# Every extra column is an attribute, and only a header can name it.
NOT_FOR_ATTRIBUTES = ("no header", "title and no header", "extra column")


@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        (kind, variant)
        for kind in TABLES
        for variant in FORMATS
        if kind != "attributes" or variant not in NOT_FOR_ATTRIBUTES
    ],
)
def test_file_equals_inline_rows(kind, variant, write_file):
    header, rows = TABLES[kind]
    assert compute_fingerprint(
        kind, write_file(FORMATS[variant](header, rows))
    ) == compute_fingerprint(kind, [header, *rows])


FRAMES = {
    "plain": lambda table: table,
    "objects": lambda table: table.astype(object),
    "categorical": lambda table: table.astype("category"),
    "nullable": lambda table: table.convert_dtypes(),
    "arrow": lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    "reordered": lambda table: table.iloc[::-1, ::-1],
    "id in the index": lambda table: table.set_index(table.columns[0]),
    "id in both": lambda table: table.set_index(table.columns[0], drop=False),
    "two in the index": lambda table: table.set_index(list(table.columns[:2])),
}


@pytest.mark.parametrize("variant", FRAMES)
@pytest.mark.parametrize("kind", TABLES)
def test_dataframe_and_parquet_equal_inline_rows(kind, variant, write_file):
    header, rows = TABLES[kind]
    table = FRAMES[variant](build_frame(header, rows))
    expected = compute_fingerprint(kind, [header, *rows])
    assert (
        compute_fingerprint(kind, table)
        == compute_fingerprint(kind, write_file(table.to_parquet()))
        == expected
    )


@pytest.mark.parametrize("kind", TABLES)
def test_fingerprint_depends_on_the_first_row(kind):
    header, rows = TABLES[kind]
    assert compute_fingerprint(kind, [header, *rows[1:]]) != compute_fingerprint(
        kind, [header, *rows]
    )


def test_ids_are_text_and_zero_is_a_rating(read_data, write_file, to_dict):
    source = read_data(write_file(format_text((), RATINGS)))
    assert list(source.users) == ["007", "7", "NA", "Zoë"]
    assert list(source.items) == ["2", "10", "31"]
    assert to_dict(source) == {(user, item): rating for user, item, rating in RATINGS}
    assert source.scale == (0, 5)


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float64", "float32", "Int64", "category"])
def test_numeric_ids_are_their_digits(dtype, read_data, to_dict, write_file):
    table = pd.DataFrame([[10, 1, 3.7], [2, 1, 4.0]]).astype({0: dtype, 1: dtype, 2: "float32"})
    expected = {("2", "1"): 4.0, ("10", "1"): 3.7}
    assert to_dict(read_data(table)) == to_dict(read_data(table.iloc[::-1])) == expected
    assert to_dict(read_data(write_file(table.to_csv(header=False, index=False)))) == expected


@pytest.mark.parametrize(
    "header",
    [
        "User-ID,ISBN,Book-Rating",
        "user_id:token,item_id:token,rating:float",
        "reviewerID,asin,overall",
        "Customer ID,Product,Stars (1-5)",
    ],
)
def test_common_headers_are_recognised(header, read_data, write_file, to_dict):
    reordered = ",".join(header.split(",")[::-1])
    assert to_dict(read_data(write_file(f"{reordered}\n4,b,a\n"))) == {("a", "b"): 4}


def test_an_id_column_is_preferred_to_a_title(read_data, write_file, to_dict):
    path = write_file("movie title,user name,movieId,userId,rating\nHeat,Ann,6,1,4\n")
    assert to_dict(read_data(path)) == {("1", "6"): 4}


@pytest.mark.parametrize("columns", [["wer", "Was", "note"], [3, 1, 2], ["wer", 1, "Note"]])
def test_columns_can_be_selected(columns, read_data, write_file, to_dict):
    path = write_file("Umfrage\nWas;Note;Wer\nb;4,5;a\nc;1;a\n")
    assert to_dict(read_data(path, columns=columns)) == {("a", "b"): 4.5, ("a", "c"): 1}


def test_no_break_space_in_an_id_is_a_space(read_data, write_file):
    path = write_file("user,item,rating\na,Film 3,4\nb,Film\u00a03,2\nc,Film\u202f3\u00a0,1\n")
    source = read_data(path, genres=[["Film\u00a03", "War"]])
    assert list(source.items) == ["Film 3"] and source.genres.all()


def test_path_is_not_a_glob_pattern(read_data, write_file, to_dict):
    write_file("1,1,1\n", "a1x'.csv")
    assert to_dict(read_data(write_file("2,2,2\n", "a[1]*'.csv"))) == {("2", "2"): 2}


def test_leading_zeros_after_the_sample_are_kept(read_data, write_file):
    rows = "".join(f"7,{item},4\n" for item in range(50_000))
    source = read_data(write_file(rows + "007,1,4.5\n"), columns=[1, 2, 3])
    assert list(source.users) == ["007", "7"]
    assert np.array_equal(source.ratings.values[:2], [4.5, 4])


IDS = st.text('ab7 ,;"é\n', min_size=1, max_size=5).filter(lambda id_: id_ == id_.strip())


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.dictionaries(st.tuples(IDS, IDS), st.integers(-10, 10), min_size=1, max_size=15),
    st.sampled_from(",;\t"),
    st.integers(1, 60),
)
@pytest.mark.slow
def test_csv_round_trips_at_any_block_size(tmp_path_factory, ratings, separator, block):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = [("user", "item", "rating"), *((*pair, value) for pair, value in ratings.items())]
        csv.writer(file, delimiter=separator).writerows(rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsers, "BLOCK_SIZE", block)
        assert compute_fingerprint("source", path) == compute_fingerprint("source", rows)


@pytest.mark.parametrize("largest", [999_999_999, 9_780_140_449_136])
def test_long_float_ids_keep_every_digit(largest, read_data):
    table = pd.DataFrame({"user": 1, "isbn": [1e8, 2.5, largest], "rating": 3})
    assert list(read_data(table).items) == ["2.5", "100000000", str(largest)]
