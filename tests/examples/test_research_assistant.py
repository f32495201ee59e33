import itertools
import json
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from html import escape
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from markdown_it import MarkdownIt

from agent_fsm import AgentError
from agent_fsm.testing import fault_sweep
from tests.cli.shell import DEFUSED, HOSTILE, PATIENCE, ROOT, Shell, example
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
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return __import__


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


def plan(*queries, question=""):
    return json.dumps({"queries": queries, "is_clear": not question, "question_for_user": question})


def verdict(problems=""):
    return json.dumps({"is_good": not problems, "problems": problems})


PLAN, READ, WRITE, CRITIQUE, REVISE = "keyword queries", "Summarise this", "Write a short", "report good", "Rewrite"
USUAL = {PLAN: plan(), READ: "Short.", WRITE: "A draft [1].", CRITIQUE: verdict(), REVISE: "Better [1]."}
BAD_KEY = plain(401, {"error": {"message": "Bad key."}})


def model(script=None):
    """Answers by the first key that is in the last message. Changes to `script` count while it runs."""

    def reply(request):
        text = request.json["messages"][-1]["content"]
        lines = [*(script or {}).items(), *USUAL.items()]
        line = next((line for key, line in lines if key in text), "Hm.")
        line = line.pop(0) if isinstance(line, list) else line
        return answer(line) if isinstance(line, str) else line

    return WireServer(reply)


def asked(server, key):
    return [request.json for request in server.requests if key in request.json["messages"][-1]["content"]]


def test_it_plans_searches_reads_and_revises_and_one_failure_stops_nothing(shell, no_pauses):
    papers = feed(
        ("abs/1.1v1", "Ants\n  at work", "On ants."), ("abs/1.2", "Bees", "On bees."), ("abs/cs/3", "Cats", "Hm.")
    )
    script = {
        PLAN: plan("unit testing", "is_clear"),
        "On ants.": "Ants work.",
        "On bees.": plain(400, {"error": {"message": "Not that one."}}),
        CRITIQUE: verdict("Too short."),
    }
    with arxiv(papers) as (options, queries), shell.use(model(script)) as server:
        done = shell.run(*options, "--count", "3")
    assert "[3/3]" in done.stdout + done.stderr and "Revise ─last_revision→ Report" in done.stdout
    assert sorted((q["search_query"], q["max_results"]) for q in queries) == [("testing", "3"), ("unit testing", "3")]
    assert len(asked(server, READ)) == 3 and len(asked(server, "Problems: Too short.")) == 2
    for request in server.requests:
        assert {message["role"] for message in request.json["messages"]} == {"system", "user"}
        assert "tools" not in request.json
    text = report(shell)
    assert "2 of 3 papers" in text and "Better [\\[1\\]](https://arxiv.org/abs/1.1v1)." in text
    assert "[Ants at work](https://arxiv.org/abs/1.1v1)\n\nA. Writer, 2020\n\n**Summary:** Ants work." in text
    assert "**Not summarised:**" in text and "Not that one." in text
    assert "[Cats](https://arxiv.org/abs/cs/3)" in text
    assert sorted(path.name for path in (shell.folder / "out").iterdir()) == ["report-chart.svg", "report.md"]
    assert "rejected \N{MULTIPLICATION SIGN}2" in (shell.folder / "out/report-chart.svg").read_text("utf-8")


def test_one_sentence_for_every_request_still_gives_a_report(shell):
    with shell.use(WireServer(answer("It is so."))):
        shown = shell.run(*notes(shell, {"a.txt": b"On ants."}), "--query", "ants").stdout
    assert "Plan ─no_plan→ Search" in shown and "Critique ─failed→ Report" in shown
    assert report(shell).count("It is so.") == 2 and "could not finish" in report(shell)


def test_a_run_that_the_model_never_answered_starts_anew(shell):
    with shell.use(WireServer(BAD_KEY)):
        failed = shell.run(*notes(shell, {"a.txt": b"On ants."}), "--query", "ants", status=1)
    assert "Bad key." in failed.stderr and not list((shell.folder / "out").iterdir())


def test_an_unclear_question_is_asked_about_once_and_the_run_waits_through_ctrl_c(shell):
    options = *notes(shell, {"a.txt": b"On ants."}), "--query", "ants"
    with shell.use(model({PLAN: plan(question=HOSTILE)})) as server:
        with shell.terminal(*options) as terminal:
            terminal.expect(DEFUSED)
            terminal.type("\x03", after="skip> ")
            assert terminal.status() == 130
        with shell.terminal(*options) as terminal:
            terminal.type("Red ones\n", after="skip> ")
            terminal.type("\n", after="leave> ")
            assert terminal.status() == 0
    assert len(asked(server, PLAN)) == 2 and "ants Red ones" in asked(server, WRITE)[0]["messages"][-1]["content"]


def test_with_no_terminal_it_does_not_wait_for_an_answer(shell):
    options = *notes(shell, {"a.txt": b"On ants."}), "--query", "ants"
    with shell.use(model({PLAN: plan(question="Which ants?")})), shell.start(*options) as process:
        assert process.wait(PATIENCE) == 0  # Its standard input is still open.
    assert "1 of 1" in report(shell)


def test_after_kill_9_only_the_same_job_resumes_and_no_finished_branch_runs_again(shell, no_pauses):
    papers = feed(("abs/1", "Ants", "On ants."), ("abs/2", "Bees", "On bees."))
    script = {"On bees.": stream(chunk("Hm"), HANG)}
    with arxiv(papers) as (options, queries), shell.use(model(script)) as server:
        with shell.start(*options) as process:
            assert any(b"[1/2] Ants" in line for line in process.stdout)
        script.clear()
        assert "Starting" in shell.run(*options, "--model", "openai:other").stdout
        del server.requests[:], queries[:]
        assert "Resuming" in shell.run(*options).stdout
        assert not (queries or asked(server, PLAN) or asked(server, "On ants."))
    assert "2 of 2" in report(shell)


def test_a_changed_question_count_or_source_is_another_run(examples, tmp_path, monkeypatch):
    assistant, papers, journals = examples("research_assistant"), examples("papers"), []

    async def stop(agent, folder, question):
        journals.append(folder)
        raise AgentError("Stopped.")

    monkeypatch.setattr(assistant, "advance", stop)
    for text, count, question in [("A", 1, "a"), ("A", 1, "a"), ("B", 1, "a"), ("A", 2, "a"), ("A", 1, "b")]:
        (tmp_path / "a.txt").write_text(text)
        job = assistant.Job(papers.Folder(tmp_path, tmp_path / "report.md"), count, tmp_path / "report.md")
        with pytest.raises(AgentError):
            assistant.research("local", job, question)
    assert journals[0] == journals[1] and len(set(journals)) == 4


def test_searches_side_by_side_keep_arxivs_pace(examples, monkeypatch):
    pauses = []
    monkeypatch.setattr("arxiv.time", SimpleNamespace(sleep=pauses.append))
    monkeypatch.setattr("urllib.request._opener", None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with arxiv(feed(("abs/1", "Ants", "On ants."))) as (options, _), ThreadPoolExecutor(3) as pool:
        source = examples("papers").Arxiv(options[-1])
        assert all(pool.map(source.search, "abc", [1, 1, 1]))
    assert len(pauses) == 2 and not source.may_widen("au:knuth")


@pytest.mark.parametrize(
    "invented",
    [
        "[2]",
        "[7]",
        "[^7]",
        "[2-9]",
        "[a](https://a.invalid/b)",
        "<https://a.invalid>",
        "www.a.invalid",
        "a@a.invalid",
        "arxiv.org/abs/9999.1",
        "arXiv:9999.12345",
        "doi:10.9999/a",
        "(Smith et al., 1999)",
        "\n\n[1]: https://a.invalid",
        "\n\nReferences:\n[1] Smith, Invented.",
    ],
)
def test_an_invented_reference_never_reaches_the_report(examples, tmp_path, invented):
    paper, path = examples("papers").Paper, tmp_path / "report.md"
    papers = [paper("Ants", "ants.md", summary=f"So. {invented}".split("\n")[0]), paper("Bees", "bees.md", fault="No.")]
    examples("report").write_report(path, "Insects", "m", papers, f"In [0, 1]![1]. {invented}", "")
    page = MarkdownIt().render(path.read_text("utf-8"))
    assert 'In [0, 1]!<a href="ants.md">[1]</a>.' in page
    assert set(re.findall(r'(?:href|src)="(.*?)"', page.split("<h2>2.")[0])) == {"ants.md"}
    assert not re.search(r"invalid|999|Smith|\[\^?[2-9]", page)


async def test_no_fault_loses_a_paper_or_lets_an_invented_citation_through(examples, tmp_path):
    assistant, runs, states = examples("research_assistant"), itertools.count(), set()
    (tmp_path / "tea.txt").write_text("Tea is a drink.")
    source = examples("papers").Folder(tmp_path, tmp_path / "report.md")

    def make(model):
        return assistant.make_agent(model, assistant.Job(source, 1, tmp_path / f"{next(runs)}.md"))

    def reply(request):
        text = request.messages[-1].text
        lines = {PLAN: plan(question="Which tea?"), CRITIQUE: verdict("" if "Better" in text else "Thin.")}
        return next(line for key, line in (USUAL | lines).items() if key in text).replace("[1]", "[1, 9]")

    async def go_on(machine):
        await (machine.process_message("Green") if machine.workflow_state in ("Listen", "Ask") else machine.start())

    def invariant(machine):
        states.add(machine.workflow_state)
        if machine.workflow_state == "Done":
            text = machine.agent.deps.output.read_text("utf-8")
            assert "1 of 1" in text and set(re.findall(r"\]\((.*?)\)", text)) == {"tea.txt"} and "9" not in text

    await fault_sweep(make, ["Tea", go_on, go_on, go_on], reply, invariant)
    assert states == {"Done", "GiveUp"}


def test_it_is_checked_and_drawn_with_no_side_effect(tmp_path):
    shell, target = Shell(tmp_path), f"{example('research_assistant')[0]}:agent"
    assert "Every state can be reached" in shell.run("check", target).stdout
    assert "Critique" in shell.run("diagram", target).stdout
    assert list(tmp_path.iterdir()) == []


def test_a_question_sees_the_summaries_and_can_search(shell, no_pauses):
    script = {
        READ: "Ants work.",
        "And wasps?": tool_calls(("search_papers", '{"query": "wasps"}')),
        "Wasps (": "Sting.",
    }
    pages = feed(("abs/1", "Ants", "On ants.")), feed(("abs/2", "Wasps", "On wasps."))
    with arxiv(*pages) as (options, queries), shell.use(model(script)) as server:
        assert "Sting." in shell.run(*options, "--ask", "And wasps?").stdout
    said = [message["content"] for message in server.requests[-1].json["messages"]]
    assert "Ants work." in said[0] and said[-1] == "Wasps (https://arxiv.org/abs/2): On wasps."
    assert queries[1]["search_query"] == "wasps"


def test_titles_abstracts_and_summaries_stay_text(shell):
    with arxiv(feed(("abs/1) <b>", MARKUP, MARKUP))) as (options, _), shell.use(model({READ: f"\n{MARKUP}\n"})):
        shell.run(*options)
    page = MarkdownIt().enable(["table", "strikethrough"]).render(report(shell))
    text = escape(MARKUP)
    assert f'<h2>1. <a href="https://arxiv.org/abs/1%29%20%3Cb%3E">{text}</a></h2>' in page
    summary = text.replace("http://a.invalid", "(unverified reference removed)")
    assert f"</strong> {summary}</p>\n<blockquote>\n<p>{text}</p>" in page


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
        os.fsdecode(b"caf\xe9.txt") if sys.platform == "linux" else "cafe.txt": b"A name that is not UTF-8.",
        ".hidden/c.md": b"Secret.",
        "d.pdf": b"%PDF",
    }
    with shell.use(WireServer(answer("Short."))) as server:
        assert "word.txt' is not a PDF or a text file" in shell.run(*notes(shell, files)).stderr
    assert asked(server, "Title: Café\n\nOn coffee.\n")
    text = report(shell)
    for expected in (
        "5 of 7",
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
    assert len(asked(server, READ)) == len(asked(server, "On bees.")) == 2


def test_ctrl_c_and_a_refused_key_keep_what_is_done_and_the_same_command_goes_on(shell):
    options = notes(shell, {"a.txt": b"On ants.", "b.txt": b"On bees."})
    script = {"On bees.": stream(chunk("Hm"), HANG)}
    with shell.use(model(script)) as server:
        with shell.terminal(*options) as terminal:
            terminal.type("\x03", after="[1/2]")
            assert terminal.status() == 130
        assert "1 of 2" in report(shell) and "The run ended first." in report(shell)
        script["On bees."] = BAD_KEY
        (line,) = shell.run(*options, status=1).stderr.splitlines()
        assert "Bad key." in line and "1 of 2" in report(shell)
        script.clear()
        shell.run(*options)
        assert "2 of 2" in report(shell) and len(asked(server, "On ants.")) == 1
        script[READ] = plain(400, {"error": {"message": "No."}})
        assert "no report was written" in shell.run(*options, status=1).stderr
    assert "2 of 2" in report(shell)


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
