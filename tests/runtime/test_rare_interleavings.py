"""Interleavings that the seeded search is too short to find. Each ends with all of its checks."""

import pytest

from tests.runtime import test_guarantees


@pytest.fixture
def state():
    return test_guarantees.Interleavings()


def test_a_branch_fails_as_a_move_is_asked_for(state):
    state.open(guarded=False, slow=False, concurrency=3, listeners=(0, 1), chart=True, opens=False, memory="window")
    state.answer_a_question(count=0, plan=[], which=0)
    state.fire(which=0)
    state.send(count=14, plan=["fan", "refused"], streamed=True, text="hello", when_busy="queue", which=0)
    state.send(count=17, plan=["contested", "truncated"], streamed=False, text="hello", when_busy="queue", which=1)
    state.fire(which=0)
    state.teardown()


def test_a_call_ends_before_the_next_starts_and_then_the_process_dies(state):
    state.open(listeners=(0, 1), memory="function", concurrency=3, chart=True, opens=False, slow=True, guarded=False)
    state.answer_a_question(count=20, plan=["aside"], which=0)
    state.regenerate(count=200, plan=["refused"], which=0)
    state.send(count=21, plan=[], streamed=True, text="hello", when_busy="reject", which=0)
    state.send(count=5, plan=["contested", "leak", "fan"], streamed=True, text="hello", when_busy="steer", which=0)
    state.rewind(back=1, count=0, force=True, which=0)
    state.add_message(said=("hello", "user"), which=0)
    state.let_time_pass(seconds=100, timer_is_late=True)
    state.send(count=25, plan=["tools", "child", "fan"], streamed=True, text="hello", when_busy="queue", which=1)
    state.crash(recover=False, which=0)
    state.teardown()


def test_a_branch_asks_for_approval_as_its_turn_is_cancelled(state):
    state.open(slow=False, listeners=(0,), opens=False, chart=True, concurrency=3, memory="summary", guarded=True)
    state.fail_a_delivery()
    state.answer_a_question(count=18, plan=[], which=1)
    state.send(count=14, plan=["fan", "leak", "approval"], streamed=True, text="hello", when_busy="interrupt", which=0)
    state.send(count=14, plan=["fan", "leak", "approval"], streamed=True, text="hello", when_busy="interrupt", which=0)
    state.crash(recover=True, which=0)
    state.run_loop(count=4)
    state.cancel(which=1)
    state.teardown()


def test_a_branch_asks_for_approval_as_a_move_is_asked_for(state):
    state.open(memory="function", chart=True, guarded=True, opens=True, listeners=(0,), concurrency=3, slow=False)
    state.send(count=28, plan=["cut", "tools"], streamed=False, text="hello", when_busy="queue", which=0)
    state.fire(which=0)
    state.fire(which=0)
    state.rewind(back=2, count=0, force=True, which=0)
    state.fire(which=0)
    state.send(count=1, plan=["fan", "aside", "aside"], streamed=True, text="hello", when_busy="steer", which=1)
    state.send(count=12, plan=["approval"], streamed=False, text="hello", when_busy="reject", which=0)
    state.fire(which=0)
    state.fire(which=0)
    state.send(count=29, plan=["refused"], streamed=True, text="hello", when_busy="queue", which=0)
    state.fire(which=0)
    state.teardown()
