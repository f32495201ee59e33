"""The GET routes but the event stream. They read the store and no machine, so they can start nothing."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from typing import Any, Literal, TypeAlias

import anyio.to_thread
from pydantic import BaseModel, Field, PydanticUserError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from agent_fsm.core.conversation import Conversation
from agent_fsm.core.errors import AgentError, Failure, InputError
from agent_fsm.core.events import Assignment
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.transcript import opens_withheld
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.core.workflow.position import Position
from agent_fsm.server import wire
from agent_fsm.server.attachments import attachment_response
from agent_fsm.server.charts import Standing, standings
from agent_fsm.server.replays import Replays
from agent_fsm.stores.base import Query, Store

WorkflowOf: TypeAlias = Callable[[Assignment | None], Workflow | None]
"""The workflow of the agent that a conversation belongs to, if that is known here."""

_NO_NUL = r"^[^\x00]*$"


class _Listing(wire.Input):
    state: AgentState | None = None
    workflow_state: str | None = Field(None, pattern=_NO_NUL)
    after: str = Field("", pattern=_NO_NUL)
    limit: int = Field(100, ge=1, le=1000)


class _Moment(wire.Input):
    at: int | None = Field(None, ge=0)


class _Drawing(_Moment):
    chart: Literal["lifecycle", "workflow"] | None = None
    format: Literal["mermaid", "dot", "svg"] = "mermaid"


class Queries:
    def __init__(self, store: Store, workflow: WorkflowOf, *, read_only: bool) -> None:
        self._store, self._workflow, self._read_only = store, workflow, read_only
        self._replays = Replays(store)
        self._drawing = anyio.Semaphore(2)  # Each SVG is a child process.

    async def health(self, request: Request) -> Response:
        await self._store.read("health", limit=1)
        return wire.json_response({"status": "ok", "read_only": self._read_only})

    async def conversations(self, request: Request) -> Response:
        asked = wire.query(request, _Listing)
        query = Query([asked.state.value] if asked.state else None, asked.workflow_state)
        found = await self._store.list(query, after=asked.after, limit=asked.limit + 1)
        page = found[: asked.limit]
        return wire.json_response({"conversations": page, "next": page[-1].id if len(found) > len(page) else None})

    async def state(self, request: Request) -> Response:
        state, _ = await self._look(request, wire.query(request, _Moment).at)
        return wire.json_response(state)

    async def view(self, request: Request) -> Response:
        """The state, with all that the page needs to draw it."""
        state, charts = await self._look(request, wire.query(request, _Moment).at)
        return wire.json_response(state | {"charts": {name: await charts[name].for_page() for name in charts}})

    async def diagram(self, request: Request) -> Response:
        asked = wire.query(request, _Drawing)
        _, charts = await self._look(request, asked.at)
        if asked.chart and asked.chart not in charts:
            raise InputError("The conversation has no workflow. Ask for chart=lifecycle.")
        diagram = charts[asked.chart or ("workflow" if "workflow" in charts else "lifecycle")].diagram()
        if asked.format != "svg":
            return Response(getattr(diagram, asked.format), media_type="text/plain")
        async with self._drawing:
            return Response(await anyio.to_thread.run_sync(lambda: diagram.svg), media_type="image/svg+xml")

    async def attachment(self, request: Request) -> Response:
        replay = await self._replays.get(wire.conversation_id(request))
        file = replay.attachments.get(request.path_params["hash"])
        if file is None:
            raise HTTPException(404, f"The conversation {replay.id!r} has no attachment with that hash.")
        return await attachment_response(file)

    async def _look(self, request: Request, at: int | None) -> tuple[dict[str, Any], dict[str, Standing]]:
        replay = await self._replays.get(wire.conversation_id(request))
        conversation = replay.at(at)
        workflow = _if_it_fits(self._workflow(conversation.agent), conversation)
        charts, turn, visit = standings(replay, conversation, workflow), conversation.turn, conversation.visit
        deadline, fault = visit and visit.deadline, None
        try:
            moves = _legal_moves(Position(workflow, conversation)) if workflow else []
        except AgentError as error:  # A guard that raises must not hide the conversation from whoever debugs it.
            moves, fault = [], Failure.of(error)
        state = {
            "id": replay.id,
            "seq": conversation.seq,
            "state": conversation.state,
            "workflow_state": charts["workflow"].current if "workflow" in charts else None,
            "workflow_path": charts["workflow"].within if "workflow" in charts else (),
            "workflow_data": deepcopy(conversation.data) if visit else None,
            "legal_moves": moves,
            "legal_moves_error": fault,
            "pending_approvals": turn.pending_approvals if turn else [],
            "queue_size": len(conversation.queue.waiting),
            "deadline": deadline and {"trigger": deadline.trigger, "at": deadline.at},
            "parent": conversation.parent,
            "withheld_messages": _withheld(conversation) if conversation.transcript.has_withheld else [],
        }
        # This comes last, as the fold is good only until the next await.
        return state | {"usage": await wire.usage_json(conversation.usage)}, charts


def _withheld(conversation: Conversation) -> list[str]:
    turns = {id: conversation.messages_of(each) for id, each in conversation.outcomes.items() if each.turn == id}
    return [id for id, messages in turns.items() if opens_withheld(messages)]


def _if_it_fits(workflow: Workflow | None, conversation: Conversation) -> Workflow | None:
    """A linked conversation has another agent, and a stored one may be in a state that has since been removed."""
    if workflow is None or conversation.parent is not None:
        return None
    visit = conversation.visit
    return workflow if visit is None or workflow.find(visit.state) else None


def _legal_moves(position: Position) -> list[dict[str, Any]]:
    return [
        {
            "trigger": move.trigger,
            "target": move.target_name,
            "by": taker,
            "description": move.description,
            "payload": move.payload and _schema(move.payload),
        }
        for taker in ("app", "model")
        for move in position.legal(taker)
    ]


@lru_cache(256)
def _schema(payload: type[BaseModel]) -> dict[str, Any]:
    with suppress(PydanticUserError):  # A payload that only the application sends need not have one.
        return payload.model_json_schema()
    return {"type": "object"}
