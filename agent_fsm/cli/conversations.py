"""The `agent-fsm conversations` commands that manage a store."""

import asyncio
import io
import os
import re
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from agent_fsm.cli import wording
from agent_fsm.cli.keyboard import Keyboard
from agent_fsm.cli.loading import open_archive
from agent_fsm.cli.terminal import Screen, one_line
from agent_fsm.core.errors import InputError
from agent_fsm.core.units import count
from agent_fsm.stores.base import Query

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def read_labels(given: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for each in given:
        key, equals, value = each.partition("=")
        if not equals:
            raise InputError(f"{each!r} is not a label. Write KEY=VALUE, such as owner=ada.")
        if labels.setdefault(key, value) != value:
            raise InputError(f"The label {key!r} is given twice, and a conversation has only one value for it.")
    return labels


async def list_all(location: str | None, labels: Sequence[str] = ()) -> None:
    query = Query(labels=read_labels(labels) or None)
    async with open_archive(location, "read") as archive:
        infos = sorted([info async for info in archive.scan(query)], key=lambda info: -info.updated)
    rows = [
        [one_line(i.id), one_line(i.state), one_line(i.workflow_state or "-"), str(i.seq), wording.moment(i.updated)]
        for i in infos
    ]
    screen = Screen(sys.stdout)
    if not rows:
        Screen(sys.stderr).say("No conversation has those labels." if labels else "The store has no conversations.")
    elif screen.is_terminal:
        from rich.cells import cell_len

        rows.insert(0, ["ID", "STATE", "WORKFLOW", "EVENTS", "UPDATED"])
        widths = [min(40, max(map(cell_len, column))) for column in zip(*rows, strict=True)]
        header, *lines = ("  ".join(c + " " * (w - cell_len(c)) for c, w in zip(r, widths, strict=True)) for r in rows)
        screen.say((header, "bold"))
        screen.write("".join(f"{line}\n" for line in lines))
    else:
        screen.write("".join("\t".join(row) + "\n" for row in rows))


async def export(id: str, output: Path | None, location: str | None) -> None:
    content = io.BytesIO()
    async with open_archive(location, "read") as archive:
        await archive.export(id, content)
    if output:
        _write_private(output, content.getvalue())
        Screen(sys.stderr).say(f"Saved {output}")
    elif sys.stdout.isatty():
        Screen(sys.stdout).write(content.getvalue().decode())
    else:
        with suppress(OSError, AttributeError):  # Not every system or file has a mode.
            if stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode):  # The shell made it, for anyone to read.
                os.fchmod(sys.stdout.fileno(), 0o600)
        sys.stdout.buffer.write(content.getvalue())
        sys.stdout.buffer.flush()


def _write_private(path: Path, content: bytes) -> None:
    try:
        file = open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        try:
            with file:
                file.write(content)
        except BaseException:
            path.unlink()
            raise
    except FileExistsError:
        raise InputError(f"{path} already exists. Choose another name, or remove it.") from None
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}.") from error


async def import_file(path: Path, id: str | None, location: str | None, *, resume: bool) -> None:
    async with open_archive(location, "create") as archive:
        Screen(sys.stdout).say(f"Imported {one_line(await archive.import_file(path, id, resume=resume))}")


async def fork(id: str, new_id: str, at: int | None, location: str | None, *, resume: bool) -> None:
    async with open_archive(location, "write") as archive:
        await archive.fork(id, new_id, at=at, resume=resume)
    Screen(sys.stdout).say(one_line(f"Forked {id} as {new_id}"))


def delete(id: str | None, location: str | None, *, yes: bool, labels: Sequence[str] = ()) -> None:
    if id is not None and not labels:
        _delete_one(id, location, yes=yes)
    elif id is None and labels:
        _delete_labelled(read_labels(labels), location, yes=yes)
    else:
        raise InputError("Give either a conversation's id or --label KEY=VALUE.")


def _delete_labelled(labels: dict[str, str], location: str | None, *, yes: bool) -> None:
    async def find() -> int:
        async with open_archive(location, "read") as archive:
            return len([info.id async for info in archive.scan(Query(labels=labels))])

    async def erase() -> int:
        async with open_archive(location, "write") as archive:
            return await archive.delete_labelled(labels)

    if not yes:
        _confirm(f"Delete {count(asyncio.run(find()), 'conversation')} for good?")
    Screen(sys.stdout).say(f"Deleted {count(asyncio.run(erase()), 'conversation')}")


def _delete_one(id: str, location: str | None, *, yes: bool) -> None:
    async def find() -> None:
        async with open_archive(location, "read") as archive:
            await archive.events(id, limit=1)

    async def erase() -> None:
        async with open_archive(location, "write") as archive:
            await archive.delete(id)

    if not yes:
        asyncio.run(find())
        _confirm(f"Delete {one_line(id)} for good?")
    asyncio.run(erase())
    Screen(sys.stdout).say(f"Deleted {one_line(id)}")


def prune(older_than: str, location: str | None, *, yes: bool) -> None:
    if not (age := re.fullmatch(r"([0-9]{1,8}) ?([smhdw])", older_than)):
        raise InputError(f"{older_than!r} is not an age. Write a whole number and s, m, h, d or w, such as 30d.")

    async def erase() -> int:
        async with open_archive(location, "write") as archive:
            return await archive.prune(timedelta(seconds=int(age[1]) * _UNITS[age[2]]))

    if not yes:
        _confirm(f"Delete, for good, every conversation that has been idle for {older_than}?")
    Screen(sys.stdout).say(f"Deleted {count(asyncio.run(erase()), 'conversation')}")


def _confirm(question: str) -> None:
    keyboard = Keyboard()
    if not keyboard.is_terminal:
        raise InputError("Nothing was deleted, as there is no terminal to confirm on. Pass --yes.")
    if (keyboard.ask(f"{question} [y/N] ") or "").strip().lower() not in ("y", "yes"):
        raise InputError("Nothing was deleted.")
