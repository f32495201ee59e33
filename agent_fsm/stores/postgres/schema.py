"""The Postgres tables: creating them, and upgrading them from format 1.

Each script is sent whole and runs as one transaction. A process that dies or freezes can't leave it half done.
"""

from contextlib import suppress
from typing import Any

from psycopg import AsyncConnection, errors

from agent_fsm.core.errors import StoreError
from agent_fsm.stores.codec import FORMAT_VERSION, ROW_EVENTS, check_version
from agent_fsm.stores.upgrade import OLD_WRITER_MESSAGE

FORMAT = "SELECT version, identity FROM agent_fsm.format"

# A row of `appends` is a `codec.Row`. Its `token` lets a writer that never heard the outcome of its commit repeat the
# call and be told. `_events` has one row's events on each line.
_APPEND = f"""
CREATE FUNCTION agent_fsm.append(_id text, _start bigint, _changes json, _token bigint, _events bytea, _format integer)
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
        workflow_state = c.workflow_state, deadline = c.deadline, parent = c.parent, agent = c.agent, labels = c.labels,
        owed_by = c.owed_by WHERE number = c.number;
    IF c.labels IS NOT NULL THEN
        IF _changes->'labels' IS NULL THEN
            UPDATE agent_fsm.labels SET updated = c.updated WHERE id = _id;
        ELSE
            DELETE FROM agent_fsm.labels WHERE id = _id;
            INSERT INTO agent_fsm.labels SELECT _id, digest, c.updated, (_changes->>'mask')::bigint
            FROM json_array_elements_text(_changes->'digests') digest;
        END IF;
    END IF;
    IF c.seq - _start <= {ROW_EVENTS} THEN
        INSERT INTO agent_fsm.appends VALUES (c.number, _start, c.seq, _token, _events, _format);
    ELSE
        INSERT INTO agent_fsm.appends SELECT c.number, _start + (n - 1) * {ROW_EVENTS},
            least(_start + n * {ROW_EVENTS}, c.seq), _token, decode(line, 'escape'), _format
        FROM unnest(string_to_array(encode(_events, 'escape'), chr(10))) WITH ORDINALITY AS given (line, n);
    END IF;
    PERFORM pg_notify('agent_fsm', json_build_array(_id, c.seq, c.deadline)::text);
    RETURN true;
END $$;
"""

# `keep` is a function so that it sees a conversation that `append` has made earlier in the same statement.
_CONTENTS = """
CREATE TABLE agent_fsm.contents (
    conversation bigint REFERENCES agent_fsm.conversations ON DELETE CASCADE,
    hash text COLLATE "C", data bytea NOT NULL, PRIMARY KEY (conversation, hash));

CREATE FUNCTION agent_fsm.keep(_id text, _hashes text[], _data bytea[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO agent_fsm.contents SELECT number, given.* FROM agent_fsm.conversations, unnest(_hashes, _data) given
    WHERE id = _id ON CONFLICT DO NOTHING;
    RETURN true;
END $$;
"""

# `lease.py` explains these. `missing_for` gives the seconds for which a host's lock has been known to be free.
# It is null while the lock is held, and infinite for a host that has closed.
_LEASES = """
CREATE TABLE agent_fsm.leases (key bigint PRIMARY KEY, missing_since timestamptz);

CREATE FUNCTION agent_fsm.missing_for(_key bigint) RETURNS float8 LANGUAGE plpgsql AS $$
BEGIN
    -- Those who look share the lock, so that none takes another for its holder.
    IF NOT pg_try_advisory_xact_lock_shared(_key) THEN
        RETURN NULL;
    END IF;
    UPDATE agent_fsm.leases SET missing_since = now() WHERE key = _key AND missing_since IS NULL;
    RETURN coalesce(
        (SELECT extract(epoch FROM now() - greatest(missing_since, pg_postmaster_start_time()))::float8
            FROM agent_fsm.leases WHERE key = _key),
        'infinity');
END $$;
"""

# `label_index.py` explains these.
_LABELS = """
CREATE TABLE agent_fsm.labels (
    id text COLLATE "C" REFERENCES agent_fsm.conversations (id) ON DELETE CASCADE,
    label text COLLATE "C", updated float8 NOT NULL, mask bigint NOT NULL, PRIMARY KEY (id, label));
CREATE INDEX by_label ON agent_fsm.labels (label, id, mask);
CREATE INDEX by_label_and_time ON agent_fsm.labels (label, updated, id, mask);
"""

_NEW_IN_FORMAT_2 = f"""
ALTER TABLE agent_fsm.conversations ADD owed_by text;
CREATE INDEX owing ON agent_fsm.conversations (id) WHERE owed_by IS NOT NULL;
CREATE INDEX by_agent ON agent_fsm.conversations (agent, id) WHERE agent IS NOT NULL;
{_LABELS}
{_APPEND}
{_CONTENTS}
{_LEASES}
"""

_CREATE = f"""
DO $$ BEGIN
    -- IF NOT EXISTS would need the right to create a schema even where an administrator has made it.
    IF to_regnamespace('agent_fsm') IS NULL THEN CREATE SCHEMA agent_fsm; END IF;
END $$;
CREATE TABLE agent_fsm.format AS SELECT {FORMAT_VERSION} AS version, gen_random_uuid() AS identity;
CREATE TABLE agent_fsm.conversations (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text COLLATE "C" NOT NULL UNIQUE,
    seq bigint NOT NULL DEFAULT 0, updated float8 NOT NULL DEFAULT 0, state text NOT NULL DEFAULT 'Ready',
    workflow_state text, deadline float8, parent text COLLATE "C", agent text COLLATE "C", labels text);
CREATE INDEX by_state ON agent_fsm.conversations (id) WHERE state != 'Ready';
CREATE INDEX by_deadline ON agent_fsm.conversations (deadline) WHERE deadline IS NOT NULL;
CREATE INDEX by_parent ON agent_fsm.conversations (parent) WHERE parent IS NOT NULL;
CREATE TABLE agent_fsm.appends (
    conversation bigint REFERENCES agent_fsm.conversations ON DELETE CASCADE,
    start bigint NOT NULL, seq bigint, token bigint NOT NULL, events bytea NOT NULL,
    format smallint NOT NULL DEFAULT 1, PRIMARY KEY (conversation, seq));
{_NEW_IN_FORMAT_2}
"""

_UPGRADE = f"""
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
DO $upgrade$ BEGIN
    -- Of several processes, one changes this row. The others wait for it, and then find nothing to change.
    UPDATE agent_fsm.format SET version = 2 WHERE version = 1;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    -- While this waits for a long read, such as a backup, every other statement waits behind it.
    SET LOCAL lock_timeout = '1s';
    ALTER TABLE agent_fsm.conversations ADD agent text COLLATE "C", ADD labels text;
    ALTER TABLE agent_fsm.appends ADD format smallint NOT NULL DEFAULT 1;
    {_NEW_IN_FORMAT_2}
    CREATE OR REPLACE FUNCTION agent_fsm.append(_id text, _start bigint, _changes json, _token bigint, _events bytea)
    RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN RAISE '{OLD_WRITER_MESSAGE}'; END $$;
END $upgrade$;
"""


async def prepare(db: AsyncConnection[Any], name: str, *, read_only: bool) -> tuple[int, str]:
    """Create or upgrade the tables, unless `read_only`. Return their format and the store's identity."""
    encoding = db.info.parameter_status("server_encoding")
    if encoding != "UTF8":
        raise StoreError(f"{name} is encoded in {encoding}. Use a database that is encoded in UTF8.")
    try:
        version, identity = await _read_format(db)
    except errors.UndefinedTable:
        if read_only:
            raise StoreError(f"There is no store in {name}: no conversation has been stored in it.") from None
        # A process that loses the race waits for the winner's whole schema, and then gets one of these errors.
        with suppress(errors.UniqueViolation, errors.DuplicateSchema, errors.DuplicateTable):
            await db.execute(_CREATE)
        version, identity = await _read_format(db)
    if version < FORMAT_VERSION and not read_only:
        await db.execute(_UPGRADE)
        version, identity = await _read_format(db)
    check_version(version, name)
    return version, identity


async def _read_format(db: AsyncConnection[Any]) -> tuple[int, str]:
    cursor = await db.execute(FORMAT)
    ((version, identity),) = await cursor.fetchall()
    return version, str(identity)
