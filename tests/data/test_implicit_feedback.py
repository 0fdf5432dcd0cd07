import numpy as np
import pandas as pd
import pytest

from reticent.core.errors import InputError
from reticent.data.source import split_source
from reticent.scenarios.data import Data

INTERACTIONS = {("ann", "A"): 1, ("ann", "B"): 1, ("bob", "A"): 1}


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("user,item\nann,A\nann,B\nbob,A\nann,A\n", {}),
        ("ann\tA\r\nann\tB\r\nbob\tA\r\n", {}),
        ("\ufeff,item_id,user_id\n0,A,ann\n1,B,ann\n2,A,bob\n", {}),
        ("user;item;timestamp\nann;A;5\nann;B;6\nbob;A;7\n", {}),
        ("user,item,plays\nann,A,500\nann,B,1\nbob,A,7\n", {"feedback": "views"}),
        ("user,item,rating\nann,A,5\nann,B,\nbob,A,2\n", {"feedback": "views"}),
        (
            "user,item,value\nann,A,1\nann,B,1\nbob,A,1\nbob,B,0\n",
            {"feedback": "views", "missing": [0]},
        ),
        ("user,item,value\nann,A,1\nann,B,1\nbob,A,1\nbob,B,0\n", {"feedback": "views"}),
        ("user,item,rating\nann,A,0\nann,B,1\nbob,A,9\n", {"feedback": "views"}),
        ("user,item,label\nann,A,0\nann,B,1\nbob,A,2\n", {"feedback": "views"}),
        ("user,item,plays\nann,A,500\nann,B,1\nbob,A,7\nbob,B,0\n", {}),
        ("who,note,what\nann,x,A\nann,y,B\nbob,z,A\n", {"columns": ["who", "what"]}),
    ],
)
def test_implicit_feedback_is_read(text, keys, read_data, write_file, to_dict):
    source = read_data(write_file(text), **keys)
    assert source.is_implicit and source.scale == (0, 1) and to_dict(source) == INTERACTIONS


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("user,item,points\nann,A,5\nbob,A,2\n", {}, "no rating column"),
        ("user,item\nann,A\nbob,A\n", {"feedback": "ratings"}, "no rating column"),
        ("no longer ratings", {}, "holds no rows"),
        ("".join(f"{n},{1 + n % 5}\n" for n in range(30)), {}, "looks like ratings"),
        ("user,item,rating\nann,A,5\nbob,A,2\n", {"split": "time"}, "needs a time column"),
        (
            "user,item,rating,date\nann,A,5,01/02/24\nbob,A,2,03/02/24\n",
            {"split": "time"},
            "no clear time",
        ),
    ],
)
def test_ambiguous_table_is_refused(text, keys, message, read_data, write_file):
    with pytest.raises(InputError, match=message):
        read_data(write_file(text), **keys)


def test_per_user_temporal_split_is_independent_of_row_order(read_data):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "user": rng.integers(30, size=600),
            "item": rng.integers(90, size=600),
            "rating": rng.integers(1, 6, 600),
        }
    )
    table = table.drop_duplicates(["user", "item"]).reset_index(drop=True)
    table["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(
        rng.integers(9, size=len(table)), "D"
    )
    keys = {"split": "time", "min_item_ratings": 4}
    first, second = (
        split_source(read_data(frame, **keys), Data(), 0)
        for frame in (table, table[::-1].reset_index(drop=True))
    )
    assert (first.held_out == second.held_out).all()
    assert (first.test.sizes == np.floor(0.2 * first.ratings.sizes + 0.5)).all()
    dates = table.astype({"user": str, "item": str}).set_index(["user", "item"])["date"]
    train, test = (
        dates[
            list(zip(first.users[ratings.users], first.items[ratings.items], strict=True))
        ].groupby("user")
        for ratings in (first.train, first.test)
    )
    assert (train.max() <= test.min()).all()
