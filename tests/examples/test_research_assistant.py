import threading
from contextlib import contextmanager
from html import escape
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.cli.shell import ROOT, Shell, example
from tests.wire_server import HANG, WireServer, answer, chunk, plain, stream, tool_calls

RECORDINGS = ROOT.parent / "shared/recordings/arxiv"
MARKUP = "1. <img src=x> [a](http://a.invalid) ![b](c) *d* `e` $f$ &amp; | ~~g~~ \\ ](h) #"

# Runs a script without the three seconds that the arxiv package waits between requests. They are for arXiv's sake.
WITHOUT_PAUSES = """
import arxiv, functools, os, runpy, sys
arxiv.Client = functools.partial(arxiv.Client, delay_seconds=0)
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def feed(*papers, total=None):
    entries = "".join(
        f"<entry><id>http://arxiv.org/{escape(id)}</id><title>{escape(title)}</title><summary>{escape(text)}</summary>"
        "<updated>2020-01-01T00:00:00Z</updated><published>2020-01-01T00:00:00Z</published>"
        "<author><name>A. Writer</name></author></entry>"
        for id, title, text in papers
    )
    total = f'<totalResults xmlns="http://a9.com/-/spec/opensearch/1.1/">{total or len(papers)}</totalResults>'
    return 200, f'<feed xmlns="http://www.w3.org/2005/Atom">{total}{entries}</feed>'.encode()


@contextmanager
def arxiv(*pages):
    """Serves each status and body in turn, and repeats the last. Gives the options for it, and what it was asked."""
    queries = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = pages[min(len(queries), len(pages) - 1)]
            queries.append({name: value for name, (value,) in parse_qs(urlsplit(self.path).query).items()})
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield ["--query", "testing", "--api-url", f"http://127.0.0.1:{server.server_port}/query"], queries
        finally:
            server.shutdown()


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path, example("research_assistant"))


@pytest.fixture
def no_pauses(shell):
    shell.program = ("-c", WITHOUT_PAUSES, *shell.program)


def report(shell):
    return (shell.folder / "out/report.md").read_text("utf-8")


def notes(shell, files):
    for name, content in files.items():
        (path := shell.folder / "notes" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return "--folder", "notes"


def test_each_paper_is_summarised_alone_and_one_failure_stops_nothing(shell):
    papers = feed(
        ("abs/1.1v1", "Ants\n  at work", "On ants."), ("abs/1.2", "Bees", "On bees."), ("abs/cs/3", "Cats", "Hm.")
    )
    replies = answer("Ants work."), plain(400, {"error": {"message": "Not that one."}}), answer("Cats nap.")
    with arxiv(papers) as (options, queries), shell.use(WireServer(*replies)) as server:
        shown = shell.run(*options, "--count", "3").stdout
    assert "[3/3] Cats" in shown and "─fail→ Error" in shown
    assert [(query["search_query"], query["max_results"]) for query in queries] == [("testing", "3")]
    for request in server.requests:
        assert [message["role"] for message in request.json["messages"]] == ["system", "user"]
        assert "tools" not in request.json
    text = report(shell)
    assert "2 of 3 papers" in text
    assert "[Ants at work](https://arxiv.org/abs/1.1v1)\n\nA. Writer, 2020\n\n**Summary:** Ants work." in text
    assert "**Not summarised:**" in text and "Not that one." in text
    assert "[Cats](https://arxiv.org/abs/cs/3)" in text


def test_a_question_sees_the_summaries_and_can_search(shell, no_pauses):
    replies = answer("Ants work."), tool_calls(("search_papers", '{"query": "wasps"}')), answer("Wasps sting.")
    pages = feed(("abs/1", "Ants", "On ants.")), feed(("abs/2", "Wasps", "On wasps."))
    with arxiv(*pages) as (options, queries), shell.use(WireServer(*replies)) as server:
        assert "Wasps sting." in shell.run(*options, "--ask", "And wasps?").stdout
    said = [message["content"] for message in server.requests[-1].json["messages"]]
    assert "Ants work." in said[0] and said[-1] == "Wasps (https://arxiv.org/abs/2): On wasps."
    assert queries[1]["search_query"] == "wasps"


def test_titles_abstracts_and_summaries_stay_text(shell):
    with arxiv(feed(("abs/1) <b>", MARKUP, MARKUP))) as (options, _), shell.use(WireServer(answer(f"\n{MARKUP}\n"))):
        shell.run(*options)
    page = MarkdownIt().enable(["table", "strikethrough"]).render(report(shell))
    text = escape(MARKUP)
    assert f'<h2>1. <a href="https://arxiv.org/abs/1%29%20%3Cb%3E">{text}</a></h2>' in page
    assert f"</strong> {text}</p>\n<blockquote>\n<p>{text}</p>" in page


@pytest.mark.parametrize("flawed", [feed(total=1), (200, feed(("abs/1", "Ants", "On ants."))[1][:-30]), (503, b"")])
def test_an_empty_or_cut_page_is_asked_for_again(shell, no_pauses, flawed):
    with arxiv(flawed, feed(("abs/1", "Ants", "On ants."))) as (options, queries), shell.use(WireServer(answer("Ok."))):
        shell.run(*options)
    assert len(queries) == 2 and "> On ants." in report(shell)


@pytest.mark.parametrize(
    ("page", "expected"), [(feed(("api/errors#bad", "Error", "bad query")), "query: bad query"), (feed(), "No papers")]
)
def test_a_refused_or_fruitless_search_gets_one_line(shell, page, expected):
    with arxiv(page) as (options, queries), shell.use(WireServer(answer("Unused."))):
        (line,) = shell.run(*options, status=1).stderr.splitlines()
    assert expected in line and len(queries) == 1


def test_a_folder_is_read_as_people_save_it(shell):
    files = {
        "a (1).MD": "\ufeff# Café\r\n\r\nOn coffee.\r\n".encode(),
        "deep/b.txt": b"word " * 5000,
        "empty.txt": b"\n",
        "old.txt": "café".encode("cp1252"),
        "wide.txt": "你好\r\n世界".encode("utf-16"),
        "word.txt": b"PK\3\4\0",
        ".hidden/c.md": b"Secret.",
        "d.pdf": b"%PDF",
    }
    with shell.use(WireServer(answer("Short."))) as server:
        assert "word.txt' is not a PDF or a text file" in shell.run(*notes(shell, files)).stderr
    assert "Title: Café\n\nOn coffee.\n" in server.requests[0].json["messages"][-1]["content"]
    text = report(shell)
    for expected in (
        "4 of 6",
        "[Café](../notes/a%20%281%29.MD)",
        "first 12,000",
        "It is empty",
        "> café",
        "> 你好 世界",
    ):
        assert expected in text


def test_a_folder_is_searched_by_its_words_and_the_report_is_no_paper(shell):
    options = notes(shell, {"a.txt": b"On ants.", "b.txt": b"On bees."})
    with shell.use(WireServer(answer("Bees."))) as server:
        for _ in range(2):
            shell.run(*options, "--query", "BEES", "-o", "notes/report.md")
    assert ["On bees." in request.json["messages"][-1]["content"] for request in server.requests] == [True, True]


def test_ctrl_c_keeps_what_is_done_and_a_useless_run_keeps_the_last_report(shell):
    options = notes(shell, {"a.txt": b"On ants.", "b.txt": b"On bees."})
    replies = answer("Ants."), stream(chunk("Hm"), HANG), plain(401, {"error": {"message": "Bad key."}})
    with shell.use(WireServer(*replies)):
        with shell.terminal(*options) as terminal:
            terminal.type("\x03", after="Hm")
            assert terminal.status() == 130
        (line,) = shell.run(*options, status=1).stderr.splitlines()
    assert "Bad key." in line
    assert "1 of 2" in report(shell) and "The run ended first." in report(shell)


@pytest.mark.skipif(not RECORDINGS.is_dir(), reason="needs the arXiv recordings")
def test_recorded_replies(shell, no_pauses):
    def recorded(*names, status=200):
        return arxiv(*((status, (RECORDINGS / f"{name}.xml").read_bytes()) for name in names))

    with shell.use(WireServer(answer("Short."))):
        with recorded("search-page-1", "search-page-2") as (options, queries):
            shell.run(*options, "--count", "12")
        assert "12 of 12" in report(shell) and [query["start"] for query in queries] == ["0", "10"]
        with recorded("error-status-400", status=400) as (options, _):
            assert "refused the query" in shell.run(*options, status=1).stderr


def test_the_real_model_writes_a_report(shell, small_model):
    text = "We counted ants in ten gardens for a year. Gardens with more trees had twice as many ants."
    with arxiv(feed(("abs/1", "Ants in gardens", text))) as (options, _):
        shell.run(*options)
    summary = next(line for line in report(shell).splitlines() if line.startswith("**Summary:**"))
    assert any(word in summary.lower() for word in ("ants", "garden", "tree"))  # It is sampled, so its words vary.
