"""An airline's rules as a chart, replayed on recorded conversations to find the writes that it would have stopped.

python examples/airline_policy.py conversations.jsonl.gz

Each line of the file has Chat Completions `messages` and a `reward`, as in the airline task of tau-bench.
"""

import asyncio
import gzip
import json
import sys
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, Literal

from pydantic import BaseModel

from agent_fsm import Agent, Context, Deny, Hooks, State, ToolCall, ToolResult, Transition, Workflow, only_after
from agent_fsm.testing import replay

NOW = datetime(2024, 5, 15, 15)
"""The benchmark's clock stands still."""
MOST_PAYMENTS = {"certificate": 1, "credit_card": 1, "gift_card": 3}

Cabin = Literal["basic_economy", "economy", "business"]


class Flight(BaseModel):
    flight_number: str
    date: str


class Reservation(BaseModel):
    cabin: Cabin
    flights: list[Flight]
    insurance: Literal["yes", "no"]
    created_at: datetime
    total_baggages: int


class Case(BaseModel):
    membership: str = ""
    reservations: dict[str, Reservation] = {}
    handed_over: bool = False


def remember(case: Case, call: ToolCall, result: ToolResult) -> None:
    """What a tool's result tells the chart. The tools call this, and so does a replay, in which they don't run."""
    found = json.loads(result.text) if result.text.startswith("{") else {}
    if "membership" in found:
        case.membership = found["membership"]
    if "reservation_id" in found:
        case.reservations[found["reservation_id"]] = Reservation(**found)
    if call.name == "transfer_to_human_agents":
        case.handed_over = True


Desk = Context[Callable[[str, dict[str, Any]], str], Case]


def backend(name: str, context: Desk, **arguments: Any) -> str:
    """The agent's `deps` is the airline's system: a function from a tool's name and arguments to its answer."""
    text = context.deps(name, arguments)
    remember(context.data, ToolCall(name), ToolResult("", name, text))
    return text


def get_user_details(user_id: str, context: Desk) -> str:
    return backend("get_user_details", **locals())


def get_reservation_details(reservation_id: str, context: Desk) -> str:
    return backend("get_reservation_details", **locals())


def search_direct_flight(origin: str, destination: str, date: str, context: Desk) -> str:
    return backend("search_direct_flight", **locals())


def search_onestop_flight(origin: str, destination: str, date: str, context: Desk) -> str:
    return backend("search_onestop_flight", **locals())


def list_all_airports(context: Desk) -> str:
    return backend("list_all_airports", **locals())


def calculate(expression: str, context: Desk) -> str:
    return backend("calculate", **locals())


def think(thought: str) -> str:
    return ""


def transfer_to_human_agents(summary: str, context: Desk) -> str:
    return backend("transfer_to_human_agents", **locals())


def book_reservation(
    user_id: str,
    origin: str,
    destination: str,
    flight_type: Literal["one_way", "round_trip"],
    cabin: Cabin,
    flights: list[Flight],
    passengers: list[dict[str, str]],
    payment_methods: list[dict[str, Any]],
    total_baggages: int,
    nonfree_baggages: int,
    insurance: Literal["yes", "no"],
    context: Desk,
) -> str:
    return backend("book_reservation", **locals())


def update_reservation_flights(
    reservation_id: str, cabin: Cabin, flights: list[dict[str, Any]], payment_id: str, context: Desk
) -> str:
    return backend("update_reservation_flights", **locals())


def update_reservation_baggages(
    reservation_id: str, total_baggages: int, nonfree_baggages: int, payment_id: str, context: Desk
) -> str:
    return backend("update_reservation_baggages", **locals())


def cancel_reservation(reservation_id: str, context: Desk) -> str:
    return backend("cancel_reservation", **locals())


def send_certificate(user_id: str, amount: int, context: Desk) -> str:
    return backend("send_certificate", **locals())


LOOKUPS = [get_user_details, get_reservation_details, search_direct_flight, search_onestop_flight, list_all_airports]
HELPERS = [calculate, think, transfer_to_human_agents]
CHANGES = [book_reservation, update_reservation_flights, update_reservation_baggages, cancel_reservation]


def identified(case: Case) -> bool:
    return bool(case.membership or case.reservations)


def may_be_compensated(case: Case) -> bool:
    is_covered = any(each.insurance == "yes" or each.cabin == "business" for each in case.reservations.values())
    return case.membership in ("silver", "gold") or is_covered


def handed_over(case: Case) -> bool:
    return case.handed_over


WORKFLOW = Workflow(
    [
        State(
            "Desk",
            tools=[*LOOKUPS, *HELPERS],
            states=[
                State("Identifying", instructions="Look up the customer or their reservation."),
                State(
                    "Serving",
                    tools=CHANGES,
                    states=[State("Standard"), State("Entitled", tools=[send_certificate])],
                ),
            ],
        ),
        State("HandedOver", instructions="Say that a colleague will take over.", final=True),
    ],
    [
        Transition("identify", "Identifying", "Serving", by="auto", guard=identified),
        Transition("entitle", "Standard", "Entitled", by="auto", guard=may_be_compensated),
        Transition("hand_over", "Desk", "HandedOver", by="auto", guard=handed_over),
    ],
    data=Case,
    rules=[only_after(each, "Serving") for each in [*CHANGES, send_certificate]],
)


def objection(case: Case, name: str, asked: dict[str, Any]) -> str | None:
    """A guard decides which tools are on offer. A rule on one call's arguments needs a hook."""
    if name == "book_reservation":
        kinds = [each["payment_id"].rpartition("_")[0] for each in asked["payment_methods"]]
        too_many = [kind for kind, most in MOST_PAYMENTS.items() if kinds.count(kind) > most]
        return f"Too many payments by {too_many[0]}." if too_many else None
    if name not in ("cancel_reservation", "update_reservation_flights", "update_reservation_baggages"):
        return None
    trip = case.reservations.get(asked["reservation_id"])
    if trip is None:
        return "Look the reservation up first."
    if name == "update_reservation_baggages":
        return "Bags can't be removed." if asked["total_baggages"] < trip.total_baggages else None
    if name == "update_reservation_flights":
        is_other_trip = [Flight(**each) for each in asked["flights"]] != trip.flights
        return "Basic economy flights can't be changed." if is_other_trip and trip.cabin == "basic_economy" else None
    if any(flight.date < f"{NOW:%Y-%m-%d}" for flight in trip.flights):
        return "Part of the trip has been flown."
    is_refundable = trip.cabin == "business" or trip.insurance == "yes" or NOW - trip.created_at <= timedelta(hours=24)
    return None if is_refundable else "The trip is not refundable."


def check(context: Desk, call: ToolCall) -> Deny | None:
    reason = objection(context.data, call.name, json.loads(call.arguments))
    return Deny(reason) if reason else None


agent = Agent("openai:gpt-4o", workflow=WORKFLOW, hooks=Hooks(before_tool=check), max_steps=30)


async def main(path: str) -> None:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        for run in map(json.loads, lines):
            found = (await replay(agent, run["messages"], writes=remember)).divergence
            if found:
                verdict = "passed" if run["reward"] else "failed"
                print(f"task {run['task_id']}, trial {run['trial']}, {verdict}: {found.replayed}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1]))
