"""What a chart costs as it grows: states nested five deep, with histories, deadlines, actions and rules.

python benchmarks/nesting.py
"""

import asyncio
import time
from itertools import pairwise

from agent_fsm import Agent, ChatAgentStateMachine, History, State, Transition, Workflow, only_after, only_between
from agent_fsm.testing import ScriptedModel

STATES_PER_TOWER = 10


async def act(context):
    pass


def refund():
    pass


def build(size):
    """Towers of four parents round five steps, each with a digression that comes back by history."""
    states, steps, moves = [], [], []
    for n in range(size // STATES_PER_TOWER):
        leaves = [State(f"step {n}.{i}", tools=[refund] if i == 4 else []) for i in range(5)]
        steps += [leaf.name for leaf in leaves]
        inside = leaves
        for depth in range(4):
            inside = [State(f"parent {n}.{depth}", states=inside, on_enter=act, on_exit=act)]
        states += [*inside, State(f"aside {n}")]
        moves += [
            Transition("ask", inside[0].name, f"aside {n}", by="app"),
            Transition("back", f"aside {n}", History(inside[0].name, deep=True), by="app"),
            Transition("expire", inside[0].name, steps[0], after=3600),
        ]
    moves += [Transition("next", *pair, by="app") for pair in pairwise(steps)]
    rules = [only_after(refund, "step 0.3"), only_between(refund, "step 0.3", "step 0.0")]
    return Agent(ScriptedModel([]), workflow=Workflow(states, moves, rules=rules)), len(steps)


async def measure(size):
    started = time.process_time()
    agent, steps = build(size)
    built = time.process_time()
    async with ChatAgentStateMachine(agent) as machine:
        for _ in range(steps - 1):
            for trigger in ("ask", "back", "next"):
                await machine.fire(trigger)
    walked = time.process_time()
    assert machine.diagram().mermaid
    return built - started, walked - built, time.process_time() - walked


async def main():
    for size in (100, 1000):
        build_s, walk_s, draw_s = map(min, zip(*[await measure(size) for _ in range(5)], strict=True))
        print(f"{size:5} states: build and prove {build_s:.4f} s, walk {walk_s:.4f} s, Mermaid {draw_s:.4f} s")


if __name__ == "__main__":
    asyncio.run(main())
