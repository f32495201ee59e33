"""`agent-fsm replay`: many recordings on one agent, and a summary by cause."""

import sys
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from agent_fsm.agents.agent import Agent
from agent_fsm.cli import wording
from agent_fsm.cli.conversations import read_labels
from agent_fsm.cli.loading import load_agent, open_store
from agent_fsm.cli.terminal import Part, Screen, one_line
from agent_fsm.core.errors import InputError, StoreError
from agent_fsm.core.units import count
from agent_fsm.coverage import Coverage
from agent_fsm.models.changes import Change
from agent_fsm.replay.player import replay
from agent_fsm.replay.report import Divergence, Replay
from agent_fsm.runtime.archive import Archive
from agent_fsm.stores.base import Query, Store

_LISTED = 5
"""How many ids, or changes to the prompt, a summary names."""


@dataclass(frozen=True)
class Selection:
    files: Sequence[Path]
    store: str | None
    ids: Sequence[str]
    labels: Sequence[str]
    limit: int | None


@dataclass
class _Findings:
    coverage: Coverage
    same: int = 0
    diverged: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The recordings, by the title of their divergence."""
    examples: dict[str, Divergence] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    prompt_changes: Counter[Change] = field(default_factory=Counter)
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, name: str, result: Replay) -> None:
        if found := result.divergence:
            self.diverged[found.title].append(name)
            self.examples.setdefault(found.title, found)
        else:
            self.same += 1
        self.prompt_changes.update(result.prompt_changes)
        for note in result.notes:
            self.notes[note].append(name)
        if result.coverage:
            self.coverage.add(result.coverage)


async def replay_all(target: str, selection: Selection, live_from: int | None, picture: Path | None) -> bool:
    """Say what differs, and whether nothing does."""
    agent, screen = load_agent(target), Screen(sys.stdout)
    if picture and agent.workflow is None:
        raise InputError(f"--coverage draws a workflow, and {target} has none.")
    findings, console = _Findings(Coverage(agent.workflow)), Console(stderr=True)
    async with _recordings(agent, selection) as (names, store):
        if live_from is not None and len(names) != 1:
            raise InputError("--live-from is for one conversation. Name it with --conversation.")
        for name in track(names, "Replaying", console=console, transient=True, disable=not console.is_terminal):
            try:
                with redirect_stdout(sys.stderr):  # Standard output is for the report, whatever a hook prints.
                    result = await replay(agent, name, store=store, live_from=live_from)
            except (InputError, StoreError) as error:
                findings.unreadable.append(str(error) if name in str(error) else f"{name}: {error}")
                continue
            findings.add(name, result)
            if live_from is not None:
                screen.say(*[f"{line}\n" for line in result.timeline])
    _report(screen, findings)
    if agent.workflow:
        _report_coverage(screen, findings.coverage)
    _sum_up(screen, findings)
    if picture:
        Screen(sys.stderr).say(f"Saved {findings.coverage.diagram().save(picture)}")
    return not (findings.diverged or findings.unreadable)


@asynccontextmanager
async def _recordings(agent: Agent[Any], selection: Selection) -> AsyncIterator[tuple[Sequence[str], Store | None]]:
    """Paths, or else ids and their store."""
    if selection.files:
        if selection.store or selection.ids or selection.labels:
            raise InputError("Give either files, or a store and its conversations.")
        yield [str(path) for path in selection.files[: selection.limit]], None
        return
    async with aclosing(open_store(selection.store, "read")) as store:
        for id in selection.ids:
            for info in await store.list(Query(id=id), limit=1):
                if info.parent and not (info.agent and info.agent in agent.names):
                    raise InputError(f"{id!r} works for another conversation. Replay that one, {info.parent!r}.")
        yield selection.ids or await _agents_conversations(agent, store, selection), store


async def _agents_conversations(agent: Agent[Any], store: Store, selection: Selection) -> list[str]:
    """Children are replayed with their parents."""
    query = Query(labels=read_labels(selection.labels) or None)
    infos = [info async for info in Archive(store).scan(query) if info.parent is None]
    own = sorted((info for info in infos if info.agent in (None, *agent.names)), key=lambda info: -info.updated)
    others = f"{count(len(infos) - len(own), 'conversation')} of other agents. After a rename, set former_names."
    if not own:
        raise InputError("There is no conversation to replay" + (f", only {others}" if infos else "."))
    if len(own) < len(infos):
        Screen(sys.stderr).say(f"Passed over {others}")
    return [info.id for info in own[: selection.limit]]


def _report(screen: Screen, findings: _Findings) -> None:
    for found in findings.examples.values():
        title, *timeline, was, now = str(found).split("\n")
        screen.say((title, "bold"), *[f"\n{line}" for line in timeline], (f"\n{was}", "red"), (f"\n{now}\n", "green"))
    for change, times in findings.prompt_changes.most_common(_LISTED):
        heading = f"The prompt has changed in {count(times, 'conversation')}: {one_line(change.what)}"
        screen.say((heading, "bold"), *wording.diff(change), "\n")
    if (more := len(findings.prompt_changes) - _LISTED) > 0:
        screen.say(f"The prompt has {count(more, 'other change')}. To see one conversation's, use --conversation.\n")


def _report_coverage(screen: Screen, coverage: Coverage) -> None:
    chart, untaken, unvisited = coverage.chart, coverage.untaken, coverage.unvisited
    states, edges = len(chart.states) - len(chart.children), len(chart.edges)
    entered = f"{states - len(unvisited)} of {count(states, 'state')}"
    screen.say((f"Coverage: {entered}, {edges - len(untaken)} of {count(edges, 'transition')}", "bold"))
    width = max((len(one_line(state)) for state in coverage.states), default=0)
    for state in chart.states:
        if state in coverage.states:
            screen.say(" · ".join(coverage.states[state].lines()), lead=f"  {one_line(state):<{width}}  ")
    if unvisited:
        screen.say(one_line(", ".join(unvisited)), lead=("  Never entered: ", "yellow"))
    if untaken:
        lines = [one_line(f"{edge.source} --{edge.trigger}--> {edge.target}") for edge in untaken]
        screen.say("\n".join(lines), lead=("  Never taken: ", "yellow"))
    screen.say()


def _listed(names: Sequence[str]) -> Part:
    return f"({', '.join([*map(one_line, names[:_LISTED]), *['…'] * (len(names) > _LISTED)])})", "dim"


def _sum_up(screen: Screen, findings: _Findings) -> None:
    for note, names in findings.notes.items():
        screen.say(f"{note} ", _listed(names), lead=("! ", "yellow"))
    for title, names in sorted(findings.diverged.items(), key=lambda item: -len(item[1])):
        screen.say(f"{title}, in {count(len(names), 'conversation')} ", _listed(names), lead=("✗ ", "red"))
    for error in findings.unreadable:
        screen.say(one_line(error), lead=("✗ ", "red"))
    total = findings.same + sum(map(len, findings.diverged.values())) + len(findings.unreadable)
    lead = ("✓ ", "green") if findings.same == total else ""
    screen.say((f"{findings.same:,} of {count(total, 'conversation')} replayed unchanged.", "bold"), lead=lead)
