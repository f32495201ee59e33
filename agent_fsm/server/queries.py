"""The GET routes but the event stream. They read the store and no machine, so they can start nothing."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import anyio.to_thread
from pydantic import BaseModel, PydanticUserError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from agent_fsm.agents.agent import Agent
from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, Failure, InputError
from agent_fsm.core.events import Assignment
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.transcript import opens_withheld
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.core.workflow.position import Position
from agent_fsm.models.records import call_at, model_calls
from agent_fsm.runtime.archive import Archive
from agent_fsm.runtime.host import AgentHost
from agent_fsm.server import inputs, outputs, shown, wire
from agent_fsm.server.access import OWNER, Access
from agent_fsm.server.attachments import MEDIA_TYPES, attachment_response
from agent_fsm.server.charts import Standing, standings
from agent_fsm.server.controls import controls
from agent_fsm.server.digests import Digests, last_failure
from agent_fsm.server.journals import Journals, KeptJournal
from agent_fsm.server.routes import route
from agent_fsm.stores.base import ConversationInfo, Query, Store

type WorkflowOf = Callable[[Assignment | None], Workflow | None]
"""The workflow of the agent that a conversation belongs to, if that is known here."""

MAX_SEARCHED = 10_000
"""How many conversations one request looks through for failures."""


class Queries:
    def __init__(self, store: Store, workflow: WorkflowOf, host: AgentHost[Any] | None) -> None:
        self._store, self._workflow, self._host = store, workflow, host
        self._journals, self._failures = Journals(store), Digests(partial(last_failure, store))
        self._drawing = anyio.Semaphore(2)  # Each SVG is a child process.

    @route("GET", "/health", "user", {200: outputs.Health})
    async def health(self, request: Request) -> Response:
        """Whether the store answers."""
        await self._store.read("health", limit=1)
        return wire.json_response(outputs.Health(status="ok", read_only=self._host is None))

    @route("GET", "/conversations", "user", {200: outputs.Page})
    async def conversations(self, request: Request, query: inputs.Listing) -> Response:
        """A page of the caller's conversations."""
        access, archive = Access.of(request), Archive(self._store)
        wanted = _query(access, query)
        found: list[ConversationInfo] = []
        failures: dict[str, str | None] = {}
        after: str | None = query.after
        size, searched = inputs.MAX_PAGE if query.failed else min(query.limit + 1, inputs.MAX_PAGE), 0
        # The application may give a user's label to a conversation that is out of their reach.
        # Not even a cursor may name it.
        while after is not None and len(found) <= query.limit and searched < MAX_SEARCHED:
            infos, after = await archive.page(wanted, after=after, limit=size)
            if access.is_operator:
                failures |= await self._failures.of(info for info in infos if info.state == AgentState.READY)
            if query.failed:
                searched += len(infos)
                infos = [info for info in infos if failures.get(info.id)]
            found += [info for info in infos if access.reaches(self._host, info)]
        page = found[: query.limit]
        cursor = wanted.cursor(page[-1]) if len(found) > len(page) else after
        summaries = [_summary(access, info, failures.get(info.id)) for info in page]
        return wire.json_response(outputs.Page(conversations=summaries, next=cursor))

    @route("GET", "/conversations/{id}", "user", {200: outputs.State})
    @route("GET", "/conversations/{id}/state", "user", {200: outputs.State})
    async def state(self, request: Request, query: inputs.Moment) -> Response:
        """Where a conversation stands."""
        state, _, _ = await self._look(request, query.at)
        return wire.json_response(state)

    @route("GET", "/conversations/{id}/messages", "user", {200: outputs.History})
    async def messages(self, request: Request) -> Response:
        """The history by message, oldest first, less what was rewound."""
        access, journal = Access.of(request), await self._journal(request)
        visible = shown.visible_exchanges(access, self._agent, journal.at(None))
        return wire.json_response(outputs.History(exchanges=[shown.exchange_json(access, each) for each in visible]))

    @route("GET", "/conversations/{id}/labels", "user", {200: outputs.Labels})
    async def labels(self, request: Request) -> Response:
        """A conversation's labels."""
        access = Access.of(request)
        info = await access.find(self._store, self._host, wire.conversation_id(request))
        return wire.json_response(outputs.Labels(labels=access.labels(info.labels)))

    @route("GET", "/conversations/{id}/attachments/{hash}", "user", {200: MEDIA_TYPES})
    async def attachment(self, request: Request) -> Response:
        """An attachment's bytes."""
        access, journal = Access.of(request), await self._journal(request)
        files = journal.attachments
        if not access.is_operator:
            visible = shown.visible_exchanges(access, self._agent, journal.at(None))
            messages = [each for exchange in visible for each in exchange.messages if each.role != "assistant"]
            files = {file.hash: file for message in messages for file in message.files}
        file = files.get(request.path_params["hash"])
        if file is None:
            raise HTTPException(404, "The conversation has no attachment with that hash.")
        return await attachment_response(file)

    @route("GET", "/conversations/{id}/view", "operator", {200: outputs.View})
    async def view(self, request: Request, query: inputs.Moment) -> Response:
        """The state, with all that the inspector needs to draw it."""
        state, charts, offered = await self._look(request, query.at)
        pictures = {name: await charts[name].for_page() for name in charts}
        return wire.json_response({**state, "charts": pictures, "controls": offered})

    @route("GET", "/conversations/{id}/diagram", "operator", {200: ["text/plain", "image/svg+xml"]})
    async def diagram(self, request: Request, query: inputs.Drawing) -> Response:
        """A chart with the path that the conversation took. By default the workflow, or else the lifecycle."""
        _, charts, _ = await self._look(request, query.at)
        if query.chart and query.chart not in charts:
            raise InputError("The conversation has no workflow. Ask for chart=lifecycle.")
        diagram = charts[query.chart or ("workflow" if "workflow" in charts else "lifecycle")].diagram()
        if query.format != "svg":
            return Response(getattr(diagram, query.format), media_type="text/plain")
        async with self._drawing:
            return Response(await anyio.to_thread.run_sync(lambda: diagram.svg), media_type="image/svg+xml")

    @route("GET", "/conversations/{id}/request", "operator", {200: outputs.ModelCall})
    async def model_call(self, request: Request, query: inputs.Moment) -> Response:
        """What the model was given in the call at an event, or in the last, and what had changed."""
        journal = await self._journal(request)
        journal.at(query.at)  # It raises if there is no such event.
        call = call_at(list(model_calls(journal.events[: query.at])), journal.id, query.at)
        return wire.json_response(call.as_dict())

    @property
    def _agent(self) -> Agent[Any] | None:
        return self._host.agent if self._host else None

    async def _journal(self, request: Request) -> KeptJournal:
        access, id = Access.of(request), wire.conversation_id(request)
        if not access.is_operator:
            await access.find(self._store, self._host, id)
        return await self._journals.get(access.stored_id(id))

    async def _look(
        self, request: Request, at: int | None
    ) -> tuple[outputs.State, dict[str, Standing], outputs.Controls | None]:
        access = Access.of(request)
        if at is not None:
            access.require_operator("The state at an earlier event")
        journal = await self._journal(request)
        conversation = journal.at(at)
        workflow = _if_it_fits(self._workflow(conversation.agent), conversation)
        turn, visit = conversation.turn, conversation.visit
        deadline, fault = visit.deadline if visit else None, None
        try:
            moves = _legal_moves(access, Position(workflow, conversation)) if workflow and access.may("fire") else []
        except AgentError as error:  # A guard that raises must not hide the conversation from whoever debugs it.
            moves, fault = [], Failure.of(error)
        state: outputs.State = {
            "id": wire.conversation_id(request),
            "state": conversation.state,
            "labels": access.labels(conversation.labels),
            "queue_size": len(conversation.queue.waiting),
            "pending_approvals": shown.approvals(access, turn.pending_approvals if turn else ()),
            "legal_moves": moves,
        }
        if not access.is_operator:
            return state, {}, None
        charts = standings(journal, conversation, workflow)
        state |= {
            "seq": conversation.seq,
            "workflow_state": charts["workflow"].current if "workflow" in charts else None,
            "workflow_path": charts["workflow"].within if "workflow" in charts else (),
            "workflow_data": deepcopy(conversation.data) if visit else None,
            "legal_moves_error": fault,
            "deadline": {"trigger": deadline.trigger, "at": deadline.at} if deadline else None,
            "parent": conversation.parent,
            "withheld_messages": _withheld(conversation) if conversation.transcript.has_withheld else [],
        }
        offered = controls(journal.id, conversation, self._agent, workflow)
        # This comes last, as the fold is good only until the next await.
        state["usage"] = await wire.usage_json(conversation.usage)
        return state, charts, offered


def _query(access: Access, asked: inputs.Listing) -> Query:
    labels = {OWNER: access.user.id} if access.user else {}
    for key, _, value in (each.partition("=") for each in asked.label):
        if labels.get(key) != value:
            access.require_labels([key])
        if labels.setdefault(key, value) != value:
            raise InputError(f"The label {key!r} is given two values, and a conversation has only one.")
    for name in ("workflow_state", "parent", "failed"):
        if getattr(asked, name) not in (None, False):
            access.require_operator(name)
    states = [asked.state.value] if asked.state else None
    return Query(
        states, asked.workflow_state, parent=asked.parent, labels=labels or None, newest_first=asked.newest_first
    )


def _summary(access: Access, info: ConversationInfo, failure: str | None) -> outputs.Summary:
    summary: outputs.Summary = {
        "id": access.public_id(info.id) or "",
        "updated": info.updated,
        "state": info.state,
        "labels": access.labels(info.labels),
    }
    if access.is_operator:
        summary |= {
            "seq": info.seq,
            "workflow_state": info.workflow_state,
            "deadline": info.deadline,
            "parent": info.parent,
            "agent": info.agent,
            "failure": failure,
        }
    return summary


def _withheld(conversation: Conversation) -> list[str]:
    turns = {id: conversation.messages_of(each) for id, each in conversation.outcomes.items() if each.turn == id}
    return [id for id, messages in turns.items() if opens_withheld(messages)]


def _if_it_fits(workflow: Workflow | None, conversation: Conversation) -> Workflow | None:
    """A linked conversation has another agent, and a stored one may be in a state that has since been removed."""
    if workflow is None or conversation.parent is not None:
        return None
    visit = conversation.visit
    return workflow if visit is None or workflow.find(visit.state) else None


def _legal_moves(access: Access, position: Position) -> list[outputs.Move]:
    moves: list[outputs.Move] = []
    for taker in ("app", "model") if access.is_operator else ("app",):
        for move in position.legal(taker):
            payload = _schema(move.payload) if move.payload else None
            moves.append({"trigger": move.trigger, "by": taker, "description": move.description, "payload": payload})
            if access.is_operator:
                moves[-1]["target"] = move.target_name
    return moves


@lru_cache(256)
def _schema(payload: type[BaseModel]) -> dict[str, Any]:
    with suppress(PydanticUserError):  # A payload that only the application sends need not have one.
        return payload.model_json_schema()
    return {"type": "object"}
