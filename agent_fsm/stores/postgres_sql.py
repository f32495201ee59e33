"""The Postgres schema, and the statements that read and write it."""

from dataclasses import asdict, fields
from typing import Any

from agent_fsm.stores.base import ConversationInfo, Query
from agent_fsm.stores.codec import FORMAT_VERSION, ROW_EVENTS

# A row of `appends` holds one append, or part of a long one: the events after `start` up to `seq`, as JSON.
# Its `token` lets a writer that never heard the outcome of its commit repeat the call and be told.
SCHEMA = f"""
DO $$ BEGIN
    -- IF NOT EXISTS would need the right to create a schema even where an administrator has made it.
    IF to_regnamespace('agent_fsm') IS NULL THEN CREATE SCHEMA agent_fsm; END IF;
END $$;
CREATE TABLE agent_fsm.format AS SELECT {FORMAT_VERSION} AS version, gen_random_uuid() AS identity;
CREATE TABLE agent_fsm.conversations (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text COLLATE "C" NOT NULL UNIQUE,
    seq bigint NOT NULL DEFAULT 0, updated float8 NOT NULL DEFAULT 0, state text NOT NULL DEFAULT 'Ready',
    workflow_state text, deadline float8, parent text COLLATE "C");
CREATE INDEX by_state ON agent_fsm.conversations (id) WHERE state != 'Ready';
CREATE INDEX by_deadline ON agent_fsm.conversations (deadline) WHERE deadline IS NOT NULL;
CREATE INDEX by_parent ON agent_fsm.conversations (parent) WHERE parent IS NOT NULL;
CREATE TABLE agent_fsm.appends (
    conversation bigint REFERENCES agent_fsm.conversations ON DELETE CASCADE,
    start bigint NOT NULL, seq bigint, token bigint NOT NULL, events bytea NOT NULL, PRIMARY KEY (conversation, seq));

CREATE FUNCTION agent_fsm.append(_id text, _start bigint, _changes json, _token bigint, _events bytea)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    c agent_fsm.conversations;
BEGIN
    IF _start = 0 THEN
        INSERT INTO agent_fsm.conversations (id) VALUES (_id) ON CONFLICT DO NOTHING;
    END IF;
    SELECT * INTO c FROM agent_fsm.conversations WHERE id = _id FOR NO KEY UPDATE;
    IF c.seq IS DISTINCT FROM _start THEN
        RETURN EXISTS (SELECT FROM agent_fsm.appends
            WHERE conversation = c.number AND seq = (_changes->>'seq')::bigint AND token = _token);
    END IF;
    c := json_populate_record(c, _changes);
    UPDATE agent_fsm.conversations SET seq = c.seq, updated = c.updated, state = c.state,
        workflow_state = c.workflow_state, deadline = c.deadline, parent = c.parent WHERE number = c.number;
    IF c.seq - _start <= {ROW_EVENTS} THEN
        INSERT INTO agent_fsm.appends VALUES (c.number, _start, c.seq, _token, _events);
    ELSE
        INSERT INTO agent_fsm.appends SELECT c.number, _start + (n - 1) * {ROW_EVENTS},
            least(_start + n * {ROW_EVENTS}, c.seq), _token, decode(line, 'escape')
        FROM unnest(string_to_array(encode(_events, 'escape'), chr(10))) WITH ORDINALITY AS given (line, n);
    END IF;
    PERFORM pg_notify('agent_fsm', json_build_array(_id, c.seq, c.deadline)::text);
    RETURN true;
END $$;
"""
FORMAT = "SELECT version, identity FROM agent_fsm.format"

# The keepalives have the server drop the lock of a host whose machine has vanished.
SESSION = """
SET default_transaction_isolation = 'read committed';
SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3;
"""
READ_ONLY = "SET default_transaction_read_only = on"

LISTEN = "LISTEN agent_fsm"
NOTIFY = "SELECT count(pg_notify('agent_fsm', payload)) FROM unnest(%(payloads)b::text[]) payload"

APPEND = """
SELECT agent_fsm.append(id, start, changes::json, token, events)
FROM unnest(%(id)b::text[], %(start)b::bigint[], %(changes)b::text[], %(token)b::bigint[], %(events)b::bytea[])
    AS given (id, start, changes, token, events)
"""
READ = """
SELECT c.seq, a.start, a.seq, a.events FROM agent_fsm.conversations c
LEFT JOIN LATERAL (
    SELECT * FROM agent_fsm.appends WHERE conversation = c.number AND seq > %(after)s::bigint AND seq <= coalesce(
        (SELECT min(seq) FROM agent_fsm.appends WHERE conversation = c.number AND seq >= %(last)s::bigint), c.seq)
    ORDER BY seq
) a ON true
WHERE id = %(id)s ORDER BY a.seq
"""
DELETE = """
DELETE FROM agent_fsm.conversations WHERE id = %(id)s AND seq = coalesce(%(seq)s::bigint, seq)
RETURNING pg_notify('agent_fsm', json_build_array(id, 0, NULL)::text) IS NULL
"""

_INFOS = f"SELECT {', '.join(field.name for field in fields(ConversationInfo))} FROM agent_fsm.conversations"
DEADLINES = f"{_INFOS} WHERE deadline IS NOT NULL AND parent IS NULL ORDER BY deadline LIMIT %(limit)s"

LOCK = "SELECT pg_advisory_lock({key})"
# Those who look share the lock, so that none takes another for its holder.
LOOK_AT_LOCK = """
SELECT pg_try_advisory_xact_lock_shared(%(key)s::bigint), extract(epoch FROM now() - pg_postmaster_start_time())::float8
"""
AWAIT_UNLOCK = "SELECT pg_advisory_xact_lock_shared(%(key)s::bigint) IS NULL"


def listing(query: Query, after: str, limit: int) -> tuple[str, dict[str, Any]]:
    tests = {
        "id > %(after)s": True,
        "state = ANY(%(states)s)": query.states is not None,
        "state != 'Ready'": query.states is not None and "Ready" not in query.states,  # So that by_state is used.
        "workflow_state = %(workflow_state)s": query.workflow_state is not None,
        "updated < %(updated_before)s": query.updated_before is not None,
        "id = %(id)s": query.id is not None,
        "parent = %(parent)s": query.parent is not None,
    }
    where = " AND ".join(test for test, applies in tests.items() if applies)
    values = {**asdict(query), "states": [*map(str, query.states or ())], "after": after, "limit": limit}
    return f"{_INFOS} WHERE {where} ORDER BY id LIMIT %(limit)s", values
