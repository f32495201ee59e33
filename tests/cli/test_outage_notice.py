from tests.wire_server import answer, plain


def test_a_pipe_is_told_once_what_it_is_waiting_for(shell, serve):
    serve(*[plain(503, "down")] * 5, answer("Back."))
    done = shell.run("chat", "bots:agent", input="hi\n")
    assert done.stdout == "Back.\n"
    assert done.stderr.count("waiting for own until") == 1 and "HTTP 503: down" in done.stderr
