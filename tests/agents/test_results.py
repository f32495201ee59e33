import asyncio
import itertools
import json
import sqlite3
import threading
from collections import namedtuple
from contextlib import closing
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from ipaddress import ip_network
from typing import Any

import anyio
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sqlalchemy as sa
from pydantic import BaseModel, Field, SecretStr, field_serializer
from sqlalchemy import orm

from agent_fsm import ToolError
from agent_fsm.agents import results
from agent_fsm.agents.content import Image
from agent_fsm.agents.results import render, render_async

Point = namedtuple("Point", "x y")


def data(value):
    rendered = render(value, None)
    assert not rendered.is_error, rendered.text
    return json.loads(rendered.text, parse_constant=pytest.fail)


class Account:
    def __init__(self):
        self.owner, self.api_key, self._pin, self._plan = "Ada", "k", 1, "gold"
        self.headers = {"Authorization": "k"}

    @property
    def plan(self):
        return self._plan


class Slotted:
    __slots__ = ("a", "unset")

    def __init__(self):
        self.a = 1


class Money:
    def __str__(self):
        return "3 EUR"


@dataclass
class Page:
    body: str = field(repr=False)
    token: str = field(repr=False)


class Card(BaseModel):
    number: str = "4111"
    pin: SecretStr = SecretStr("1")
    note: str = Field("x", exclude=True)

    @field_serializer("number", when_used="json")
    def masked(self, number):
        return "****"


class Box(BaseModel):
    inside: Any


CASES = {
    "named tuple": ([Point(1, 2)], [{"x": 1, "y": 2}]),
    "views": ([{"a": 1}.keys(), {"a": 1}.items()], [["a"], [["a", 1]]]),
    "keys": ({date(2030, 1, 2): 1, np.int64(3): 2, "3": 4}, {"2030-01-02": 1, "3": 2, "3 (2)": 4}),
    "bytes": ([b"hi", b"\xff"], ["hi", {"base64": "/w=="}]),
    "numbers": ([float("nan"), float("inf"), Decimal("1.10")], ["NaN", "Infinity", "1.10"]),
    "network": (ip_network("10.0.0.0/8"), "10.0.0.0/8"),
    "object": (
        Account(),
        {"owner": "Ada", "api_key": "[hidden]", "headers": {"Authorization": "[hidden]"}, "plan": "gold"},
    ),
    "slots": (Slotted(), {"a": 1}),
    "own text": ([Money()], ["3 EUR"]),
    "dataclass": (Page("text", "k"), {"body": "text", "token": "[hidden]"}),
    "model": (Card(), {"number": "****", "pin": "**********"}),
    "odd value in a model": (Box(inside=np.arange(2)), {"inside": [0, 1]}),
    "nested lazy": ({"a": (group for _, group in itertools.groupby("aab"))}, {"a": [["a", "a"], ["b"]]}),
    "array": (np.arange(2000).reshape(2, -1), [list(range(1000)), list(range(1000, 2000))]),
    "array items": ([np.float32(0.1), np.bool_(True), np.array(2)], [0.1, True, 2]),
    "array of times": (np.array(["2030-01-02", "NaT"], "M8[ns]"), ["2030-01-02T00:00:00.000000000", None]),
    "array of records": (np.array([(1, "a")], [("n", int), ("s", "U1")]), [{"n": 1, "s": "a"}]),
    "masked array": (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
    "frame": (pd.DataFrame({"n": range(99)}), [{"n": n} for n in range(99)]),
    "empty cells": (pd.DataFrame({"a": [pd.NaT], "b": [pd.NA], "c": [np.nan]}), [dict.fromkeys("abc")]),
    "times": (pd.DataFrame({"t": pd.to_datetime(["2030-01-02"])}), [{"t": "2030-01-02T00:00:00"}]),
    "index and twin columns": (pd.DataFrame([[1, 2]], [2030], ["a", "a"]), [{"index": 2030, "a": 1, "a (2)": 2}]),
    "grouped": (
        pd.DataFrame({"a": ["x"], "b": [1], "n": [2]}).groupby(["a", "b"]).n.sum(),
        [{"a": "x", "b": 1, "n": 2}],
    ),
    "series": (pd.Series([1, 2]), [1, 2]),
    "polars": ([pl.DataFrame({"a": [[1]]}), pl.LazyFrame({"a": [2]}), pl.Series([3])], [[{"a": [1]}], [{"a": 2}], [3]]),
    "arrow": ([pa.table({"a": [1, None]}), pa.array([{"b": 2}])], [[{"a": 1}, {"a": None}], [{"b": 2}]]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_value_arrives_as_its_data(name):
    value, expected = CASES[name]
    assert data(value) == expected


def test_database_rows_keep_their_column_names():
    with closing(sqlite3.connect(":memory:")) as database:
        assert data(database.execute("SELECT 1 AS a")) == [{"a": 1}]
        database.row_factory = sqlite3.Row
        assert data(database.execute("SELECT 1 AS a, 2 AS a").fetchall()) == [{"a": 1, "a (2)": 2}]


def test_an_orms_queries_and_entities_are_read_even_after_a_commit():
    class Base(orm.DeclarativeBase):
        pass

    class Pet(Base):
        __tablename__ = "pets"
        name: orm.Mapped[str] = orm.mapped_column(primary_key=True)

    Base.metadata.create_all(engine := sa.create_engine("sqlite://"))
    with orm.Session(engine) as session:
        session.add(pet := Pet(name="Rex"))
        session.commit()
        rows = sa.select(Pet.name)
        for value in ([pet], session.query(Pet), session.execute(rows), session.execute(rows).mappings()):
            assert data(value) == [{"name": "Rex"}]
        assert data(session.execute(sa.delete(Pet))) == {"rowcount": 1}
    engine.dispose()


@pytest.mark.parametrize("odd", [object(), threading.Lock(), print, json])
def test_a_value_with_no_data_is_an_error_that_names_it_and_keeps_its_neighbours(odd):
    rendered = render({"odd": odd, "rows": list(range(50))}, None)
    assert rendered.is_error and "tool ran" in rendered.text and type(odd).__name__ in rendered.text
    assert "48,49]" in rendered.text and "0x" not in rendered.text


def test_a_cycle_is_marked_and_a_repeat_is_not():
    shared = [Point(1, 2)]
    value = {"a": shared, "b": shared}
    value["self"] = value
    assert data(value) == {"a": [{"x": 1, "y": 2}], "b": [{"x": 1, "y": 2}], "self": "[The dict that contains this]"}


@pytest.mark.parametrize("limit", [0, 50, None])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"a": [x]}, lambda x: Box(inside=Box(inside=x))])
def test_an_endless_value_is_cut_with_a_marker(limit, wrap, monkeypatch):
    monkeypatch.setattr(results, "MAX_LAZY_CHARS", 500)
    for endless in (itertools.count(), itertools.repeat([]), itertools.repeat({})):
        shown, marker = render(wrap(endless), limit).text.split("\n")
        assert marker.startswith("[Truncated") and len(shown) <= (1000 if limit is None else limit)


def test_a_lazy_value_that_just_fits_is_whole():
    assert render(iter([[1], {"a": "b"}]), 15).text == '[[1],{"a":"b"}]'


async def test_async_iterators_are_read_from_the_loop_and_from_a_thread_and_closed():
    closed = []

    async def count():
        try:
            for n in itertools.count():
                await asyncio.sleep(0)
                yield n
        finally:
            closed.append(True)

    for rendered in (
        await render_async({"n": count()}, 12),
        await anyio.to_thread.run_sync(render, {"n": count()}, 12),
        await asyncio.to_thread(render, {"n": count()}, 12),
    ):
        assert rendered.text.startswith('{"n":[0,1,2,\n[Truncated')
    assert len(closed) == 3


async def test_a_query_set_is_read_in_the_way_that_suits_where_the_tool_ran():
    class Rows:
        def __iter__(self):
            yield "sync"

        async def __aiter__(self):
            yield "async"

    assert (render(Rows(), None).text, (await render_async(Rows(), None)).text) == ('["sync"]', '["async"]')


def test_an_error_in_a_lazy_values_own_code_escapes():
    def rows():
        yield 1
        raise ToolError("Gone.")

    with pytest.raises(ToolError):
        render({"rows": rows()}, None)


def test_images_are_content_wherever_they_are():
    image = Image(b"\x89PNG\r\n\x1a\n" + bytes(8))
    for value, text in [
        (image, ""),
        (("Here.", image, {"n": 1}), 'Here.\n{"n":1}'),
        (Box(inside=[image]), '{"inside":["[Image: attachment 1]"]}'),
    ]:
        assert render(value, None) == results.Rendered(text, (image,))
