"""Trust, edges, correlations, weights, genres and attributes."""

import numpy as np
import pandas as pd
import pytest

from reticent.core.errors import InputError
from reticent.data.attributes import read_attributes, read_genres
from reticent.data.relations import read_correlations, read_edges, read_trust, read_user_values
from reticent.scenarios.fields import Frame

IDS = pd.Index(["1", "2", "10"])


def to_lists(arrays):
    return [list(array) for array in arrays]


def test_trust_is_directed_distinct_and_keeps_non_raters(write_file):
    path = write_file(" 10 1 1\n 1 30 1\n 10 1 1\n 2 2 1\n 4 30 1\n")
    assert to_lists(read_trust(path, IDS)) == [[0, 1, 2, 3], [4, 1, 0, 4], ["4", "30"]]


def test_distrust_is_no_edge(write_file, log):
    path = write_file("trustee,trustor,trust\n1,2,-1\n2,10,0.5\n10,1,0\n7,1,-1\n")
    assert to_lists(read_trust(path, IDS)) == [[2], [1], []]
    assert "skipped 3 rows with 0 or less" in log.text


@pytest.mark.parametrize("header", ["", "user,friend", "wer,wem", "# FromNodeId,ToNodeId"])
def test_edges_are_kept_among_known_users(header, write_file, log):
    assert to_lists(read_edges(write_file(f"{header}\n10,1\n1,99\n1,2\n"), IDS)) == [[0, 2], [1, 0]]
    assert "skipped 1 of 3 rows" in log.text


def test_users_named_like_a_header_are_still_users():
    rows = (("user1", "user2"), ("user2", "user1"))
    assert to_lists(read_edges(rows, pd.Index(["user1", "user2"]))) == [[0, 1], [1, 0]]


def test_correlation_pairs_are_deduplicated(log):
    rows = ((10, 1, 0.3), (1, 10, 0.3), (2, 2, 1), (2, 1, 0), (2, 99, 0.9), (2, 10, ""))
    assert to_lists(read_correlations(rows, IDS)) == [[0, 0], [1, 2], [0, 0.3]]
    assert "skipped 1 of 5 rows" in log.text


def test_a_user_who_is_not_listed_has_no_value():
    values = read_user_values(((10, 0), (1, 2.5), (1, 2.5), (7, 1)), IDS, "weights")
    np.testing.assert_array_equal(values, [2.5, np.nan, 0])


def test_ids_may_be_in_an_unnamed_index():
    table = Frame(pd.DataFrame({"weight": [3, 4]}, index=[10, 2]))
    np.testing.assert_array_equal(read_user_values(table, IDS, "weights"), [np.nan, 4, 3])
    np.testing.assert_array_equal(read_attributes(table, IDS)["weight"], [np.nan, 4, 3])


@pytest.mark.parametrize(
    "content",
    [
        "1,War|Film Noir\n10,War\n2,(no genres listed)\n99,Western\n",
        "1\tWar\n1\tfilm noir\n10\twar\n",
        'movieId,title,genres\n1,"Heat, The",War|Film Noir\n10,Ran,War\n',
        "1::Heat::War|Film Noir\n10::Ran::War\n",
        "item,title,War,Film Noir\n1,Heat,1,1\n2,Up,0,0\n10,Ran,1,0\n",
        "id,genre1,genre2\n1,War,Film Noir\n10,War\n",
        "item,genres\n1,\"['War', 'Film Noir']\"\n10,['War']\n",
        "item_id:token\tclass:token_seq\n1\tWar Film-Noir\n10\tWar\n",
    ],
)
def test_common_genre_layouts(content, write_file):
    assert read_genres(write_file(content), IDS).astype(int).tolist() == [[1, 1], [0, 0], [0, 1]]


def test_genres_as_lists_in_a_dataframe(write_file):
    table = pd.DataFrame({"item": [1, 10], "genres": [["War", "Noir"], ["War"]]})
    for form in (Frame(table), write_file(table.to_parquet())):
        assert read_genres(form, IDS).astype(int).tolist() == [[1, 1], [0, 0], [0, 1]]


def test_attributes_are_numbers_or_text_with_missing_values(write_file):
    path = write_file("Gender,ID,Age,Zip,Job\nF,10,31,02139,none\nNA,1,,94043,\nM,77,5,1,x\n")
    expected = pd.DataFrame(
        {
            "age": [np.nan, np.nan, 31],
            "gender": [None, None, "F"],
            "job": [None, None, "none"],
            "zip": ["94043", None, "02139"],
        },
        index=IDS,
    )
    pd.testing.assert_frame_equal(read_attributes(path, IDS), expected)


def read_weights(table, users):
    return read_user_values(table, users, "weights")


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        (read_trust, "u1,u2\n", "line 1: 'u1'.*matches no user.*'1', '2', '10'.*data.trust"),
        (read_trust, "1,2,0\n", "0 or less in column 3 in every row"),
        (read_trust, "a,b,c\n1,2,1\n", "line 1: .*header that names the columns truster, trusted"),
        (read_trust, "1,2\n,2\n", "line 2: the truster is empty"),
        (read_edges, "1,u2\n", "line 1: 'u2'.*matches no user"),
        (read_correlations, "a,b,0.5\n", "line 1: 'a'.*matches no item.*server.similarity"),
        (read_correlations, "1,2,0.5\n1,10,-0.1\n", "line 2: '-0.1'.*between 0 and 1"),
        (read_correlations, "1,2,1.5\n", "line 1: '1.5'.*between 0 and 1"),
        (read_correlations, "1,2,0.5\n2,1,0.4\n", "line 2: this pair has another value in line 1"),
        (read_correlations, ",1,2,10\n1,1,0,0\n2,0,1,0\n10,0,0,1\n", "wide matrix"),
        (read_weights, "1,2\n2,heavy\n", "line 2: 'heavy'"),
        (read_weights, "1,2\n1,3\n", "line 2: this user has another value in line 1"),
        (read_weights, "5,2\n", "matches no user"),
        (read_genres, "5,War\n", "matches no item.*data.genres"),
        (read_genres, "1,Heat,War\n2,Up,Comedy\n", "no column clearly holds genres"),
        (read_attributes, "1,F,20\n2,M,30\n", "line 1: data.attributes needs a header"),
        (read_attributes, "user,age\n1,20\n1,30\n", "line 3: this user has another value"),
        (read_attributes, "user,age,Age\n1,20,21\n", "two columns called 'age'"),
        (read_attributes, "user,age\n1,old\n2,2\n3,3\n4,4\n5,5\n", "line 2: 'old'.*not a number"),
    ],
)
def test_invalid_table_error_names_path_and_cause(reader, content, message, write_file):
    path = write_file(content)
    with pytest.raises(InputError, match=message) as error:
        reader(path, IDS)
    assert str(path) in str(error.value)
