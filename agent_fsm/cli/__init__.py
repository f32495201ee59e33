"""The `agent-fsm` command. Programs with a terminal of their own may use `terminal`, `keyboard` and `view`."""

lazy from agent_fsm.cli.app import app
lazy from agent_fsm.cli.terminal import plain_errors


def main() -> None:
    with plain_errors():
        app(prog_name="agent-fsm")
