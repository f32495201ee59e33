"""The statements that read and write the Postgres tables."""

import json
from dataclasses import asdict
from typing import Any

from agent_fsm.stores.base import INFO_FIELDS, Query, read_cursor
from agent_fsm.stores.codec import FORMAT_VERSION, Row
from agent_fsm.stores.label_index import COUNT_UP_TO, entries
from agent_fsm.stores.upgrade import columns, rows_after

type Statement = tuple[str, dict[str, Any]]

_NO_END = 2**63 - 1

BACKEND_PID = "SELECT pg_backend_pid()"
# With these the server notices a client whose machine has vanished, and drops its lock.
KEEPALIVES = "SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3"

LISTEN = "LISTEN agent_fsm"
NOTIFY = "SELECT count(pg_notify('agent_fsm', payload)) FROM unnest(%(payloads)b::text[]) payload"

_APPEND = f"agent_fsm.append(id, start, changes::json, token, events, {FORMAT_VERSION})"
_GIVEN = """
unnest(%(id)b::text[], %(start)b::bigint[], %(changes)b::text[], %(token)b::bigint[], %(events)b::bytea[])
    AS given (id, start, changes, token, events)
"""
APPEND = f"SELECT {_APPEND} FROM {_GIVEN}"
APPEND_WITH_CONTENT = f"""
SELECT CASE WHEN {_APPEND} THEN agent_fsm.keep(id, %(hashes)b::text[], %(data)b::bytea[]) ELSE false END FROM {_GIVEN}
"""
FETCH = """
SELECT data FROM agent_fsm.conversations JOIN agent_fsm.contents ON conversation = number
WHERE id = %(id)s AND hash = %(hash)s
"""
DELETE = """
DELETE FROM agent_fsm.conversations WHERE id = %(id)s AND seq = coalesce(%(seq)s::bigint, seq)
RETURNING pg_notify('agent_fsm', json_build_array(id, 0, NULL)::text) IS NULL
"""

# The planner takes every label for a rare one, and would fetch and sort all that have it. So a statement that begins
# with this comment runs under these settings.
WALKS_AN_INDEX = "/* in index order */"
ONLY_INDEXES = "SET LOCAL enable_sort = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off"
_RAREST = f"""
SELECT digest FROM unnest(%(digests)s::text[]) digest ORDER BY (
    SELECT count(*) FROM (
        SELECT FROM agent_fsm.labels WHERE label = digest ORDER BY id LIMIT {COUNT_UP_TO}) few
) LIMIT 1
"""

LOCK = "SELECT pg_advisory_lock(%(key)s::bigint)"
RECORD_LEASE = "INSERT INTO agent_fsm.leases VALUES (%(key)s) ON CONFLICT (key) DO UPDATE SET missing_since = NULL"
MISSING_FOR = "SELECT agent_fsm.missing_for(%(key)s::bigint)"
# The server lets go of a lock a moment after its connection closes, so this waits for that too.
END_LEASE = """
WITH ended AS (DELETE FROM agent_fsm.leases WHERE key = %(key)s::bigint)
SELECT pg_advisory_xact_lock_shared(%(key)s::bigint) IS NULL
"""
# Each look takes a lock until the statement ends, and the server has room for only so many.
FORGET_DEAD_HOSTS = """
DELETE FROM agent_fsm.leases WHERE key IN (
    SELECT key FROM (SELECT key FROM agent_fsm.leases ORDER BY random() LIMIT 100 FOR UPDATE SKIP LOCKED) sample
    WHERE agent_fsm.missing_for(key) > 3600
) RETURNING key
"""


def reading(id: str, after: int, limit: int | None, version: int) -> Statement:
    """Each result is the number of the journal's last event, then a Row. The Row is null if none is needed."""
    text = f"""
    SELECT c.seq, a.* FROM agent_fsm.conversations c
    LEFT JOIN LATERAL (
        SELECT {columns(Row._fields, version)} FROM agent_fsm.appends
        WHERE conversation = c.number AND {rows_after("seq", "%(after)s::bigint", version)} AND seq <= coalesce(
            (SELECT min(seq) FROM agent_fsm.appends WHERE conversation = c.number AND seq >= %(last)s::bigint), c.seq)
        ORDER BY seq
    ) a ON true
    WHERE id = %(id)s ORDER BY a.seq
    """
    last = _NO_END if limit is None else min(after + limit, _NO_END)
    return text, {"id": id, "after": after, "last": last}


def deadlines(limit: int, version: int) -> Statement:
    where = "deadline IS NOT NULL AND parent IS NULL"
    return f"{_infos(version)} WHERE {where} ORDER BY deadline LIMIT %(limit)s", {"limit": limit}


def listing(query: Query, after: str, limit: int, version: int) -> Statement:
    tests = {
        "state = ANY(%(states)s)": query.states is not None,
        "state != 'Ready'": query.states is not None and "Ready" not in query.states,  # So that by_state is used.
        "workflow_state = %(workflow_state)s": query.workflow_state is not None,
        "updated < %(updated_before)s": query.updated_before is not None,
        f"{columns(['owed_by'], version)} IS NOT NULL": query.owing,
        "id = %(id)s": query.id is not None,
        "parent = %(parent)s": query.parent is not None,
        f"{columns(['agent'], version)} = %(agent)s": query.agent is not None,
    }
    where = " AND ".join(["true", *(test for test, applies in tests.items() if applies)])
    values = {**asdict(query), "states": [*map(str, query.states or ())], "after": after, "limit": limit}
    page = "l.id > %(after)s ORDER BY l.id LIMIT %(limit)s"
    if query.newest_first:
        values["time"], values["after"] = read_cursor(after)
        page = "(l.updated, l.id) < (%(time)s, %(after)s) ORDER BY l.updated DESC, l.id DESC LIMIT %(limit)s"
    if not query.labels:
        return f"{_infos(version)} l WHERE {where} AND {page}", values
    if version == 1:
        return f"{_infos(version)} WHERE false", {}
    # OFFSET 0 keeps the order of the join.
    text = f"""{WALKS_AN_INDEX}
    SELECT c.* FROM agent_fsm.labels l, LATERAL (
        {_infos(version)} WHERE id = l.id AND {where} AND labels::jsonb @> %(labels)s::jsonb OFFSET 0) c
    WHERE l.label = ({_RAREST}) AND l.mask & %(mask)s::bigint = %(mask)s::bigint AND {page}
    """
    return text, {**values, **entries(query.labels)._asdict(), "labels": json.dumps(query.labels)}


def _infos(version: int) -> str:
    return f"SELECT {columns(INFO_FIELDS, version)} FROM agent_fsm.conversations"
