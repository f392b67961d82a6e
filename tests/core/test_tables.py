"""Tabular results keep every row and every name."""

import collections
import pickle
import sqlite3
import typing

import jsonschema
import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest
import sqlalchemy
from sqlalchemy.orm import Session

import ciel
from ciel.testing import call_tool

Order = collections.namedtuple("Order", "id total")
FRAME = pd.DataFrame({"id": [1, 2], "total": [9.5, None]})
ROWS = [{"id": 1, "total": 9.5}, {"id": 2, "total": None}]


class Line(typing.NamedTuple):
    id: int
    total: float | None


class Report(pydantic.BaseModel, arbitrary_types_allowed=True):
    rows: list[Line] | pd.DataFrame


def result_of(value):
    def report():
        return value

    return call_tool(report)


@pytest.mark.parametrize(
    "table",
    [
        FRAME,
        FRAME.set_index("id"),
        FRAME.convert_dtypes(),
        FRAME.set_index("id")["total"],
        pl.DataFrame(ROWS),
        [Order(1, 9.5), Order(2, None)],
        np.array([(1, 9.5), (2, None)], dtype=[("id", "i8"), ("total", "O")]),
    ],
)
def test_a_table_is_a_list_of_rows_wherever_it_stands(table):
    assert result_of(table).data == ROWS
    assert result_of({"rows": table}).data == {"rows": ROWS}


def test_rows_inside_a_model_keep_their_names():
    for rows in (FRAME, [Line(1, 9.5), Line(2, None)]):
        assert result_of(Report(rows=rows)).data == {"rows": ROWS}


def test_repeated_labels_and_names_lose_nothing():
    twice = pd.concat([FRAME, FRAME])
    assert result_of(twice).data == [{"index": n % 2, **ROWS[n % 2]} for n in range(4)]
    assert [row["id"] for row in result_of(twice["id"]).data] == [1, 2, 1, 2]
    wide = result_of(pd.concat([FRAME, FRAME * 2], axis=1)).data
    assert list(wide[0].values()) == [1, 9.5, 2, 19]
    grouped = FRAME.assign(day=pd.Timestamp("2026-01-02")).groupby(["day", "id"]).size()
    assert result_of(grouped).data[1] == {"day": "2026-01-02T00:00:00", "id": 2, "value": 1}
    assert result_of(FRAME.iloc[0]).data == ROWS[0]


def test_an_empty_table_still_names_its_columns():
    assert result_of(FRAME[:0]).data == {"columns": ["id", "total"], "rows": []}


@pytest.mark.slow
def test_a_huge_table_is_cut_and_marked():
    result = result_of(pd.DataFrame({"n": range(2_000_000)}))
    assert (result.data[0], result.data[-1]) == ({"n": 0}, "[cut: 1500000 more rows]")


def test_rows_of_a_database_keep_their_names():
    query, expected = "select 1 as id, 2 as id, 3 as total", [{"id": 1, "id_1": 2, "total": 3}]
    database = sqlite3.connect(":memory:", check_same_thread=False)
    result = result_of(database.execute(query))
    assert (result.data, pickle.loads(pickle.dumps(result.output))) == (expected, [(1, 2, 3)])
    database.row_factory = sqlite3.Row
    assert result_of(database.execute(query).fetchall()).data == expected
    database.close()

    engine = sqlalchemy.create_engine("sqlite://", connect_args={"check_same_thread": False})
    with engine.connect() as connection:
        for read in (lambda r: r, lambda r: r.all(), lambda r: r.mappings().all()):
            assert result_of(read(connection.execute(sqlalchemy.text(query)))).data == expected
    engine.dispose()


def test_the_labels_of_counts_are_kept_even_if_they_look_like_row_numbers():
    counts = pd.Series([0, 0, 1]).value_counts()
    assert result_of(counts).data == [{"index": 0, "count": 2}, {"index": 1, "count": 1}]


def test_nanosecond_times_are_not_shown_as_integers():
    times = np.array(["2020-01-01"], "datetime64[ns]")
    text = "2020-01-01T00:00:00.000000000"
    assert result_of(times).data == [text]
    records = np.rec.fromarrays([times, np.array([7]), np.array(["a"])], names="at,n,s")
    assert result_of(records).data == [{"at": text, "n": 7, "s": "a"}]


def test_a_lazy_query_gives_its_rows(tmp_path):
    assert result_of(pl.LazyFrame({"id": [1, 2], "total": [9.5, None]})).data == ROWS
    assert "cut" in result_of(pl.LazyFrame({"id": range(10_002)})).data[-1]
    with Session(sqlalchemy.create_engine(f"sqlite:///{tmp_path}/shop.db")) as session:
        assert result_of(session.query(sqlalchemy.literal(1).label("id"))).data == [{"id": 1}]


def test_the_output_schema_of_a_named_tuple_describes_an_object():
    @ciel.tool
    def lines() -> list[Line]:
        return [Line(1, 9.5)]

    jsonschema.validate(call_tool(lines).data, lines.as_tool.output_schema)
