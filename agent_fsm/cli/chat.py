"""`agent-fsm chat`.

The main thread reads the keyboard and takes Ctrl-C. The event loop has a thread of its own, so deadlines
fire and other processes are heard while the prompt waits.
"""

import logging
import os
import shlex
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal
from pydantic_core import from_json

from agent_fsm.agents.agent import Agent
from agent_fsm.agents.content import File, Image, as_content
from agent_fsm.cli import wording
from agent_fsm.cli.keyboard import Keyboard, pasted_paths
from agent_fsm.cli.loading import explain, load_agent, open_store
from agent_fsm.cli.session import Session, narrowed
from agent_fsm.cli.terminal import Screen, one_line
from agent_fsm.core import events as ev
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import ConfigurationError, InputError
from agent_fsm.core.lifecycle import IDLE_STATES
from agent_fsm.core.units import count
from agent_fsm.ids import new_id
from agent_fsm.runtime.assignment import Fit, wrong_agent_error
from agent_fsm.runtime.host import AgentHost
from agent_fsm.runtime.inputs import check_id
from agent_fsm.stores.base import Store
from agent_fsm.stores.memory import MemoryStore

_RECAP = 300


def chat(
    target: str | None, model: str | None, id: str | None, location: str | None, verbose: bool | None, paths: list[Path]
) -> bool:
    """Hold a conversation, and say whether it succeeded."""
    agent, stored = _choose_agent(target, model), id is not None or location is not None
    files = [as_content(path) for path in paths]
    store = open_store(location, "create") if stored else MemoryStore()
    keyboard, screen = Keyboard(), Screen(sys.stderr)
    if id is None:
        id = new_id(8)
        if stored:
            screen.say((f"Resume this conversation with --conversation {id}", "dim"))
    session = Session(keyboard, verbose=verbose)
    logging.getLogger("agent_fsm").addHandler(_WhereItRaised(logging.ERROR))
    # What a tool prints must not land among piped answers.
    with redirect_stdout(sys.stdout if sys.stdout.isatty() else sys.stderr), start_blocking_portal() as portal:
        portal.call(_refuse_wrong_agent, agent, store, check_id(id, "conversation"))
        host = portal.call(partial(AgentHost, agent, store=narrowed(store, id)))
        with portal.wrap_async_context_manager(session.open(host, id)):
            _Dialogue(portal, session, keyboard, files, stored=stored).run()
    return keyboard.is_terminal or not session.failed


def _choose_agent(target: str | None, model: str | None) -> Agent[Any]:
    if target is not None:
        agent = load_agent(target)
        return agent if model is None else agent.replace(model=model)
    if model := model or os.environ.get("AGENT_FSM_MODEL"):
        return Agent(model)
    raise ConfigurationError(
        "Name a model with --model or AGENT_FSM_MODEL (such as openai:gpt-5-mini, ollama:qwen3 or local), "
        "or pass module:agent."
    )


async def _refuse_wrong_agent(agent: Agent[Any], store: Store, id: str) -> None:
    """Going on without the workflow, or without the tools that were asked for, would spoil the conversation."""
    conversation = Conversation.from_stored(id, await store.read(id))
    calls = conversation.turn.calls.values() if conversation.turn else ()
    if conversation.agent and not conversation.parent and conversation.agent.name not in agent.names:
        raise wrong_agent_error(id, conversation, Fit.FOREIGN)
    if conversation.visit and not agent.workflow:
        needs = f"is in the workflow state {conversation.visit.state!r}"
    elif (owed := [call.call.name for call in calls if not call.result]) and not (agent.tools or agent.workflow):
        needs = f"has an unfinished call to {owed[0]!r}"
    else:
        return
    raise ConfigurationError(f"Conversation {id!r} {needs}. Pass the module:agent that it was started with.")


class _WhereItRaised(logging.Handler):
    """The model and the journal get only the type of an exception in a tool or a hook. Its author needs more."""

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(record.exc_info, tuple) and (error := record.exc_info[1]):
            with suppress(OSError):
                Screen(sys.stderr).say((f"! {one_line(explain(error))}", "red"), lead="  ")


class _Dialogue:
    def __init__(
        self, portal: BlockingPortal, session: Session, keyboard: Keyboard, files: list[Image | File], *, stored: bool
    ) -> None:
        self._portal, self._session, self._keyboard, self._stored = portal, session, keyboard, stored
        self._machine, self._screen = session.machine, Screen(sys.stderr)
        self._files = files
        """What goes with the next message."""

    def run(self) -> None:
        machine, at_terminal = self._machine, self._keyboard.is_terminal
        if at_terminal:
            self._greet()
        if machine.current_state not in IDLE_STATES:
            self._screen.say(("Finishing what another process began in this conversation.", "dim"))
            self._perform(machine.wait_until_idle)
        while self._settle_approvals():
            workflow, state = machine.agent.workflow, machine.workflow_state
            if at_terminal and workflow and state and state in workflow.endings:
                self._screen.say((f"The workflow has ended in {one_line(state)}.", "magenta"))
                return
            if (line := self._read()) is None:
                return
            try:
                self._handle(line)
            except InputError as error:
                self._session.report(error)

    def _greet(self) -> None:
        machine, say = self._machine, self._screen.say
        facts = [
            getattr(machine.agent.model, "name", ""),
            f"conversation {machine.id}" if self._stored else "not stored",
        ]
        say(("agent-fsm", "bold"), (one_line(" · ".join(["", *facts])), "dim"))
        say(("Ctrl-C cancels a turn. At the prompt, it leaves. /file PATH attaches a file.", "dim"))
        say(("/regenerate asks for the last answer again, or goes on with a turn that failed.", "dim"))
        if state := machine.workflow_state:
            say(("The workflow is in ", "dim"), (one_line(state), "bold magenta"), (".", "dim"))
            say(("/fire TRIGGER [JSON] takes a move, and /start runs the workflow with no message.", "dim"))
        if said := [each for each in machine.history if each.role != "tool" and each.text and not each.withheld]:
            say((f"\nResuming after {count(len(said), 'message')}:", "dim"))
            for message in said[-2:]:
                lead = "  you: " if message.role == "user" else "  agent: "
                say((one_line(" ".join(message.text.split()), _RECAP), "dim"), lead=(lead, "dim"))

    def _read(self) -> str | None:
        if not self._keyboard.is_terminal:
            while (line := self._keyboard.ask("")) is not None and not line.strip():
                pass
            return "" if line is None and self._files else line  # With no message to go with, the files go alone.
        self._screen.say()
        if attached := wording.attachments([file.attachment for file in self._files if file.attachment]):
            self._screen.say(("With the next message:", "dim"), *attached)
        try:
            line = self._keyboard.ask("you> ")
        except KeyboardInterrupt:
            return None
        return None if line in ("/quit", "/exit") else line

    def _handle(self, line: str) -> None:
        machine, words = self._machine, line.split(maxsplit=2)
        # Piped lines may be anyone's text, which must not make us read a file.
        if self._keyboard.is_terminal and words[:1] == ["/file"]:
            if len(words) == 1:
                raise InputError("Write /file PATH, to send an image, a PDF or a text file with the next message.")
            self._files += [as_content(path) for path in pasted_paths(line.strip().split(maxsplit=1)[1])]
            return
        if words == ["/regenerate"]:
            self._perform(machine.submit_regeneration)
            return
        match words if machine.agent.workflow else None:
            case ["/start"]:
                self._perform(machine.start)
            case ["/fire"]:
                legal = ", ".join(move.trigger for move in machine.legal_moves("app")) or "none"
                raise InputError(f"Write /fire TRIGGER [JSON]. Legal now: {legal}.")
            case ["/fire", trigger, *payload]:
                self._perform(partial(machine.fire, trigger, *map(_json_object, payload)))
            case _ if words or self._files:
                files, self._files = self._files, []
                self._perform(partial(machine.submit, line, files=files))

    def _perform(self, action: Callable[[], Awaitable[object]]) -> None:
        done = self._portal.start_task_soon(self._session.perform, action)
        try:
            while not wait([done], timeout=0.1).done:  # A wait with no timeout can sleep through a signal.
                pass
        except KeyboardInterrupt:
            self._portal.call(self._cancel)
            if not self._keyboard.is_terminal:  # Nobody wants to cancel the lines of a file one by one.
                wait([done])
                raise
        done.result()

    async def _cancel(self) -> None:
        await self._machine.cancel("Cancelled with Ctrl-C.")

    def _settle_approvals(self) -> bool:
        """Get a decision on each call that waits for one. If there is nobody to ask, say False."""
        while pending := self._machine.pending_approvals:
            call = pending[0]
            if not self._keyboard.is_terminal:
                later = f" with --conversation {shlex.quote(self._machine.id)}" if self._stored else ""
                self._session.report(
                    one_line(f"{call.name} {wording.as_json(call.arguments)} needs approval, so it has not run ")
                    + one_line(f"and no more lines were read. To decide, run this chat in a terminal{later}.")
                )
                return False
            self._keyboard.discard_typed()
            self._screen.say(*wording.describe(ev.ApprovalRequested(call, call.id)), lead="  ")
            try:
                self._perform(self._decision(call))
            except InputError as error:
                self._session.report(error)
            except EOFError:
                return False
            except KeyboardInterrupt:
                self._perform(self._cancel)
        return True

    def _decision(self, call: ev.Approval) -> Callable[[], Awaitable[object]]:
        while True:
            match self._answer("  Run it? [y]es, [e]dit the arguments, [n]o: ").lower():
                case "y" | "yes":
                    return partial(self._machine.approve, call.id)
                case "e" | "edit":
                    edited = self._answer("  Arguments: ", wording.as_json(call.arguments))
                    return partial(self._machine.approve, call.id, arguments=_json_object(edited))
                case "n" | "no":
                    return partial(self._machine.deny, call.id, self._answer("  Reason, for the model: "))

    def _answer(self, prompt: str, draft: str = "") -> str:
        if (line := self._keyboard.ask(prompt, draft)) is None:
            raise EOFError
        return line.strip()


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = from_json(text.encode(), allow_inf_nan=False)
    except ValueError as error:
        raise InputError(f"That is not JSON: {error}.") from error
    if not isinstance(value, dict):
        raise InputError('Write a JSON object, such as {"name": "value"}.')
    return value
