"""The commands and their options. Each imports what it needs when it runs, so that --help is quick."""

from pathlib import Path
from typing import Annotated, Literal
lazy import asyncio

import typer
from typer import Argument, Option

# Help drawn by rich takes more than twice as long to appear.
app = typer.Typer(
    help="Run, inspect and check LLM agents that are explicit state machines.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
stored = typer.Typer(help="List, show, copy and delete stored conversations.", no_args_is_help=True)
app.add_typer(stored, name="conversations")

_TARGET = Argument(metavar="MODULE:AGENT", help="An Agent, such as bot:agent or examples/bot.py:agent.")
Id = Annotated[str, Argument(metavar="ID", help="The conversation.")]
Store = Annotated[
    str | None,
    Option(metavar="FILE", help="A SQLite file or a Postgres URL. Default: AGENT_FSM_STORE, or your data folder."),
]
Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write here, not to standard output.")]
Resume = Annotated[bool, Option("--resume", help="Keep unfinished work. By default the copy closes it as cancelled.")]
Host = Annotated[str, Option(metavar="ADDRESS", help="Where to listen. Any but loopback needs a token.")]
Port = Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes any free port.")]
TokenFile = Annotated[
    Path | None, Option(metavar="FILE", help="Require the bearer token in this file. Default: AGENT_FSM_TOKEN.")
]
Labels = Annotated[
    list[str] | None, Option("--label", metavar="KEY=VALUE", help="Those with this label. Repeat it to need several.")
]
Yes = Annotated[bool, Option("--yes", "-y", help="Don't ask first.")]


@app.command()
def chat(
    target: Annotated[str | None, _TARGET] = None,
    model: Annotated[
        str | None,
        Option(
            "--model",
            "-m",
            metavar="MODEL",
            help="Such as openai:gpt-5-mini, ollama:qwen3 or local. Default: the agent's own, or else AGENT_FSM_MODEL.",
        ),
    ] = None,
    conversation: Annotated[
        str | None, Option("--conversation", "-c", metavar="ID", help="Store the conversation, or resume it.")
    ] = None,
    store: Store = None,
    verbose: Annotated[
        bool | None,
        Option("--verbose/--quiet", "-v/-q", help="Show states, tool calls and retries. Default: on a terminal."),
    ] = None,
    files: Annotated[
        list[Path] | None,
        Option(
            "--file", "-f", metavar="FILE", help="Send an image, PDF or text file with the first message. Repeatable."
        ),
    ] = None,
) -> None:
    """Talk to a model, or to your own agent.

    Ctrl-C cancels the turn, and at the prompt it leaves. In a pipe, each line is a message, standard output
    gets only the answers, and the exit status is 1 if any message got none.
    """
    from agent_fsm.cli.chat import chat

    raise typer.Exit(0 if chat(target, model, conversation, store, verbose, files or []) else 1)


@app.command()
def diagram(
    target: Annotated[str | None, _TARGET] = None,
    output: Output = None,
    format: Annotated[
        Literal["mermaid", "dot", "svg", "png"] | None,
        Option("--format", "-f", help="Default: what the file's suffix says, or mermaid."),
    ] = None,
    conversation: Annotated[
        str | None, Option("--conversation", "-c", metavar="ID", help="Mark the path that this conversation took.")
    ] = None,
    store: Store = None,
) -> None:
    """Draw the lifecycle chart, or an agent's workflow."""
    from agent_fsm.cli.drawing import draw

    draw(target, output, format, conversation, store)


@app.command()
def check(
    target: Annotated[str, _TARGET],
    store: Annotated[
        str | None, Option(metavar="FILE", help="Check this store's conversations too. Default: AGENT_FSM_STORE.")
    ] = None,
    migrate: Annotated[bool, Option("--migrate", help="Record new names of states, and of the agent.")] = False,
) -> None:
    """Check a workflow, and that stored conversations fit it."""
    from agent_fsm.cli.check import check

    raise typer.Exit(0 if check(target, store, migrate=migrate) else 1)


@app.command()
def replay(
    target: Annotated[str, _TARGET],
    files: Annotated[
        list[Path] | None,
        Argument(metavar="[FILE]...", help="Exports, or Chat Completions messages as JSON, in place of a store."),
    ] = None,
    store: Store = None,
    conversation: Annotated[
        list[str] | None, Option("--conversation", "-c", metavar="ID", help="Only this one. Repeatable.")
    ] = None,
    label: Labels = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Only the N newest.")] = None,
    live_from: Annotated[
        int | None, Option(metavar="N", min=0, help="Have the real model answer from this event of one conversation.")
    ] = None,
    coverage: Annotated[
        Path | None, Option(metavar="FILE", help="Draw what was taken of the workflow, as .svg, .png, .mmd or .dot.")
    ] = None,
) -> None:
    """Replay conversations on an agent, and report where it now behaves otherwise.

    No model is called, no tool or action is run, and the store is not written to. The exit status is 1 if any
    conversation diverges or can't be read, or if there is none.
    """
    from agent_fsm.cli.replay import Selection, replay_all

    selection = Selection(files or [], store, conversation or [], label or [], limit)
    raise typer.Exit(0 if asyncio.run(replay_all(target, selection, live_from, coverage)) else 1)


@app.command()
def serve(
    target: Annotated[str, _TARGET],
    store: Annotated[
        str | None, Option(metavar="FILE", help="A SQLite file or a Postgres URL. Default: AGENT_FSM_STORE, or memory.")
    ] = None,
    temporal: Annotated[
        str | None, Option(metavar="ADDRESS", help="Have turns run by the workers of this Temporal server.")
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    token_file: TokenFile = None,
    origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Let this site's pages call, with full access. May be repeated.")
    ] = None,
    max_body_bytes: Annotated[int, Option(metavar="N", min=1, help="The largest request body.")] = 8 * 2**20,
) -> None:
    """Serve an agent over HTTP, with the inspector.

    SIGTERM or Ctrl-C finishes the messages that were accepted, then exits.
    """
    from agent_fsm.cli.serve import Address, serve

    serve(target, store, temporal, Address(host, port, token_file), origin or [], max_body_bytes)


@app.command()
def inspect(
    target: Annotated[str | None, _TARGET] = None,
    store: Store = None,
    host: Host = "127.0.0.1",
    port: Port = 8001,
    token_file: TokenFile = None,
) -> None:
    """Watch a store in the inspector, without writing to it.

    Without an agent, the workflow chart shows only the moves that a conversation has made.
    """
    from agent_fsm.cli.serve import Address, inspect

    inspect(target, store, Address(host, port, token_file))


@app.command()
def worker(
    target: Annotated[str, _TARGET],
    temporal: Annotated[str, Option(metavar="ADDRESS", help="The Temporal server, such as localhost:7233.")],
    store: Annotated[
        str | None, Option(metavar="URL", help="The store that all processes share. Default: AGENT_FSM_STORE.")
    ] = None,
    heartbeat: Annotated[
        float, Option(metavar="SECONDS", help="The time between a turn's heartbeats. More delays a takeover.")
    ] = 1.0,
) -> None:
    """Run the turns that Temporal hands out."""
    from agent_fsm.cli.worker import run_worker

    run_worker(target, temporal, store, heartbeat)


@stored.command("list")
def list_all(label: Labels = None, store: Store = None) -> None:
    """List conversations, newest first."""
    from agent_fsm.cli.conversations import list_all

    asyncio.run(list_all(store, label or ()))


@stored.command()
def show(
    id: Id,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on as other processes write, until Ctrl-C.")] = False,
    store: Store = None,
) -> None:
    """Print a conversation's timeline."""
    from agent_fsm.cli.timeline import show

    asyncio.run(show(id, store, follow=follow))


@stored.command()
def request(
    id: Id,
    at: Annotated[
        int | None, Option(metavar="N", help="The model call at this event, as `show` numbers them. Default: the last.")
    ] = None,
    changes: Annotated[bool, Option("--changes", help="Print only how it differs from the call before.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print it as JSON.")] = False,
    store: Store = None,
) -> None:
    """Print what a model was given: instructions, tools, settings and messages."""
    from agent_fsm.cli.requests import show_request

    asyncio.run(show_request(id, at, store, only_changes=changes, as_json=as_json))


@stored.command()
def export(id: Id, output: Output = None, store: Store = None) -> None:
    """Write a conversation as JSON Lines."""
    from agent_fsm.cli.conversations import export

    asyncio.run(export(id, output, store))


@stored.command("import")
def import_file(
    file: Annotated[Path, Argument(metavar="FILE", help="What `export` wrote.")],
    id: Annotated[str | None, Option("--as", metavar="ID", help="Store it under this id, not its own.")] = None,
    resume: Resume = False,
    store: Store = None,
) -> None:
    """Store an exported conversation."""
    from agent_fsm.cli.conversations import import_file

    asyncio.run(import_file(file, id, store, resume=resume))


@stored.command()
def fork(
    id: Id,
    new_id: Annotated[str, Argument(metavar="NEW_ID", help="The copy.")],
    at: Annotated[int | None, Option(metavar="N", help="The last event to copy, as `show` numbers them.")] = None,
    resume: Resume = False,
    store: Store = None,
) -> None:
    """Copy a conversation, whole or up to an event."""
    from agent_fsm.cli.conversations import fork

    asyncio.run(fork(id, new_id, at, store, resume=resume))


@stored.command()
def delete(
    id: Annotated[str | None, Argument(metavar="ID", help="The conversation.")] = None,
    label: Labels = None,
    yes: Yes = False,
    store: Store = None,
) -> None:
    """Erase a conversation, or all with a label, for good."""
    from agent_fsm.cli.conversations import delete

    delete(id, store, yes=yes, labels=label or ())


@stored.command()
def prune(
    older_than: Annotated[str, Option(metavar="AGE", help="Such as 90m, 12h, 30d or 8w.")],
    yes: Yes = False,
    store: Store = None,
) -> None:
    """Erase conversations that have long been idle."""
    from agent_fsm.cli.conversations import prune

    prune(older_than, store, yes=yes)
