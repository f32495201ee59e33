"""The `agent-fsm` command. Programs with a terminal of their own may use `terminal`, `keyboard` and `view`."""


def main() -> None:
    from agent_fsm.cli.app import app
    from agent_fsm.cli.terminal import plain_errors

    with plain_errors():
        app(prog_name="agent-fsm")
