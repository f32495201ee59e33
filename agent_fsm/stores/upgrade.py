"""Reading format 1 as if it were format 2.

Stored events are never rewritten. Each row, and each export's header, says which format its events are in, and they
are upgraded as they are read. Numbers, times and message ids stay as they are: idempotency keys are made from them.
Each store's `schema.py` adds the new columns to its tables.
"""

from collections.abc import Sequence
from dataclasses import replace

from agent_fsm.core.bills import UNKNOWN
from agent_fsm.core.events import Event, HistorySummarised, ModelResponded

_MISSING_IN_FORMAT_1 = {"format": "1", **dict.fromkeys(["agent", "labels", "owed_by"], "CAST(NULL AS text)")}

OLD_WRITER_MESSAGE = "it has been upgraded to format 2. Restart this process with the newer release of agent_fsm"
"""What the database tells a process that opened it in format 1, and writes to it after the upgrade."""


def from_format_1(events: list[Event]) -> list[Event]:
    """Consecutive events that were written in format 1, as format 2 has them.

    The first one is right only if it begins its journal, as each event is compared with the one before it.
    """
    upgraded = events[:1]
    for event in events[1:]:
        same_append = event.time == upgraded[-1].time
        upgraded.append(replace(event, continues=True) if same_append else event)
    return [_with_unknown_cost(event) for event in upgraded]


def _with_unknown_cost(event: Event) -> Event:
    """A reply that has no counts was not free."""
    if isinstance(event, ModelResponded | HistorySummarised) and not event.usage.total_tokens:
        return replace(event, usage=event.usage.with_bill(UNKNOWN))
    return event


def columns(names: Sequence[str], version: int) -> str:
    """SQL for these columns. A read-only store may have tables in format 1, which lack some of them."""
    missing = _MISSING_IN_FORMAT_1 if version == 1 else {}
    return ", ".join(missing.get(name, name) for name in names)


def rows_after(seq: str, after: str, version: int) -> str:
    """SQL that picks the rows to decode for the events after `after`, given the column of a row's last event.

    In format 1 that includes the row that ends at `after`, as `from_format_1` needs the event before.
    """
    return f"{seq} >= {after} AND ({seq} > {after} OR {columns(['format'], version)} = 1)"
