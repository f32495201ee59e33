"""Every example, under every fault at every point."""

import csv
import sqlite3
from contextlib import closing
from datetime import timedelta
from itertools import count

import pytest

from agent_fsm import Agent
from agent_fsm.testing import call, fault_sweep
from tests.support import texts


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend("examples")
    return __import__


@pytest.fixture
def fresh(tmp_path):
    numbers = count()

    def folder():
        (made := tmp_path / str(next(numbers))).mkdir()
        return made

    return folder


async def test_the_support_bot_refunds_only_the_confirmed_order_and_then_forgets_the_customer(example, fresh):
    replies = {
        "I am Ada": [call("sign_in", email="ada@example.com", pin="4821"), "Hello."],
        "Refund my kettle": [call("start_refund", order=1001)],
        "When do you open?": [call("digress"), "At nine."],
        "Yes": [call("confirm")],
        "Refund order 1001.": [call("refund", order=1001), call("refund", order=1002), "Done."],
    }
    refunds, states = set(), set()

    def invariant(machine):
        if machine.agent.deps.exists():
            with closing(sqlite3.connect(machine.agent.deps)) as database:
                refunds.add(tuple(id for (id,) in database.execute("SELECT id FROM orders WHERE refund_key NOT NULL")))
        assert sum(message.text.startswith("Refunded") for message in machine.history) <= 1
        states.add(machine.workflow_state)
        assert "Session" not in machine.workflow_path
        if machine.workflow_state == "Identify":
            assert machine.workflow_data.email == ""

    make = example("support_bot").make_agent
    steps = ["I am Ada", "Refund my kettle", "When do you open?", "Yes", timedelta(hours=2), "Still there?"]
    await fault_sweep(lambda model: make(model, fresh() / "shop.db"), steps, replies, invariant)
    assert refunds == {(), (1001,)} and states == {"Identify", "Escalated"}


async def test_the_pipeline_writes_every_row_or_nothing(example, fresh):
    pipeline, states = example("data_pipeline"), set()

    def make(model):
        (source := fresh() / "in.csv").write_text(f"{pipeline.SAMPLE.column}\nGood\nBad\n")
        return pipeline.make_agent(model, pipeline.Job(source, source.with_name("out.csv")))

    def invariant(machine):
        states.add(machine.workflow_state)
        if (output := machine.agent.deps[0].output).exists():
            with output.open(encoding="utf-8-sig") as file:
                assert [row[:2] for row in csv.reader(file)][1:] == [["Good", "positive"], ["Bad", "positive"]]
        assert output.exists() or machine.workflow_state != "Done"

    await fault_sweep(make, [lambda machine: machine.start()], lambda request: '{"sentiment": "positive"}', invariant)
    assert states >= {"Done", "Failed"}


async def test_the_goal_applies_each_step_once(example):
    step = '{"target": 10, "add": 5}'

    def invariant(machine):
        assert machine.workflow_data.total in (0, 5, 10)
        assert machine.workflow_state != "Reached" or machine.workflow_data.total == 10

    await fault_sweep(
        example("autonomous_goal").make_agent, [lambda machine: machine.start()], lambda request: step, invariant
    )


@pytest.mark.parametrize(
    ("name", "line"), [("demo", call("multiply", a=2, b=3)), ("simple_chat", call("current_time"))]
)
async def test_the_chats_keep_the_guarantees(example, name, line):
    tools, answers = [getattr(example(name), line.name)], set()
    steps, replies = ["Use the tool", "Thanks"], {"Use the tool": [line, "Used."]}
    await fault_sweep(
        lambda model: Agent(model, tools=tools), steps, replies, lambda m: answers.update(texts(m.history))
    )
    assert "Used." in answers
