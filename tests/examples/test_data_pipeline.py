import asyncio
import csv
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from agent_fsm import AgentError, AgentHost, ChatAgentStateMachine, ModelError, SQLiteStore
from agent_fsm.testing import ScriptedModel
from examples.data_pipeline import BATCH, Job, make_agent, read_table, run
from tests.cli.shell import Shell, example, until
from tests.wire_server import HANG, WireServer, answer, stream

CLEAN = 'id,review\n1,"good, café"\n2,"bad\nday"\n'
LABELLED = [
    ["id", "review", "sentiment", "problem"],
    ["1", "good, café", "positive", ""],
    ["2", "bad\nday", "negative", ""],
]


def verdict(text):
    if text.startswith("Sum up"):
        return "Mixed."
    return {"good": '{"sentiment": "positive"}', "bad": '{"sentiment": "negative"}'}.get(text[:4].strip(), "Hm.")


def judge(request):
    return verdict(request.messages[-1].text)


def model_of(*script):
    return ScriptedModel(script or [judge], repeat=True)


def job_for(folder, content, **settings):
    (folder / "in.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return Job(folder / "in.csv", folder / "out.csv", **settings)


def many(rows):
    return "review\n" + "".join(f"good {n}\n" for n in range(rows))


def table(job):
    with job.output.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        '\ufeffid,review\r\n1,"good, café"\r\n2,"bad\nday"',
        'id,review\r1,"good, café"\r2,"bad\nday"\r',
        'sep=;\nid;review\n1;good, café\n2;"bad\nday"\n',
        'Reviews of March\n\nid\treview\n1\tgood, café\t\n\t\n2\t"bad\nday"\n\n',
        'id, review\n1, "good, café"\n2, "bad\nday"\n',
        CLEAN.encode("cp1252"),
        CLEAN.encode("utf-16"),
        *(f"{title}\n{CLEAN}" for title in ["Review", "Review,\n,", "Review,May 2026", "Review, all shops, by day"]),
    ],
)
async def test_it_labels_a_file_however_it_was_saved_and_leaves_only_the_result(tmp_path, content, capsys):
    await run(model_of(), job := job_for(tmp_path, content))
    assert table(job) == LABELLED
    assert "{'negative': 1, 'positive': 1}\nMixed." in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", "out.csv"}


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("", "no header"),
        ("id,text\n1,good\n", "named 'review'"),
        ("review,Review\ngood,bad\n", "exactly one"),
        ("Title\nid,review\n1,good, really\n", "line 3: it has more cells"),
        ('id,review\n1,"good\n2,bad\n', "unexpected end of data"),
        ("review\n" + "x" * 200_000, "line 2: field larger"),
        (b"PK\3\4\0", "not a text file"),
        ("Review,\nid,text\n1,good\n", "that line 1 is the header"),
        ("Review,May\n" + CLEAN, "line 1 or line 2 could be the header"),
        ("review\ngood\nreview\n", "line 1 or line 3 could be the header"),
    ],
    ids=range(10),
)
async def test_a_bad_file_is_refused_before_any_model_call(tmp_path, content, why):
    with pytest.raises(AgentError, match=why):
        await run(model := model_of(), job := job_for(tmp_path, content))
    assert not model.requests and not job.output.exists()


@pytest.mark.parametrize(
    ("content", "line", "rows"),
    [
        ("Review\n\nreview\ngood\n", None, ["good"]),
        ("id,review\n1,review\n2,good\n", None, ["review", "good"]),
        ("id,review,\n1,good,a note\n", None, ["good"]),
        ("Review,May\nid,review\n1,good\n", 2, ["good"]),
    ],
)
def test_the_header_is_told_from_a_title_or_a_row_with_the_same_word(tmp_path, content, line, rows):
    assert [text for _, text in read_table(job_for(tmp_path, content, header_line=line))] == ["review", *rows]


async def test_cells_stay_text_and_a_row_that_cannot_be_labelled_says_why(tmp_path):
    await run(model_of(), job := job_for(tmp_path, '=a,review\n-1.5,good\n"\t@b",=1+1\n-1+2\n'))
    header, good, formula, empty = table(job)
    assert (header[0], good) == ("'=a", ["-1.5", "good", "positive", ""])
    assert formula[:3] == ["'\t@b", "'=1+1", ""] and "does not fit Verdict" in formula[3]
    assert empty == ["'-1+2", "", "", "The message is empty."]


async def test_concurrency_is_bounded(tmp_path):
    active, full, release = Counter(), asyncio.Event(), asyncio.Event()

    async def held(request):
        active["now"] += 1
        active["most"] = max(active["most"], active["now"])
        if active["now"] == 3:
            full.set()
        await release.wait()
        active["now"] -= 1
        return judge(request)

    running = asyncio.create_task(run(model_of(held), job_for(tmp_path, many(12), concurrency=3)))
    await asyncio.wait_for(full.wait(), 60)
    # A fourth row that was free to start would reach the model before a whole later job ends.
    (tmp_path / "later").mkdir()
    await run(model_of(judge), job_for(tmp_path / "later", many(12), concurrency=3))
    release.set()
    await running
    assert active["most"] == 3


async def test_a_failure_releases_the_database_and_a_retry_keeps_the_finished_rows(tmp_path):
    job, model = job_for(tmp_path, many(3), concurrency=1), model_of(judge, ModelError("No credit."), judge)
    machine, database = ChatAgentStateMachine(make_agent(model, job)), job.database
    reply = await machine.start()
    assert (reply.workflow_state, reply.text) == ("Failed", "No credit.")
    with pytest.raises(sqlite3.ProgrammingError, match="closed"):
        database.execute("SELECT 1")
    assert "database" not in vars(job)
    assert (await machine.fire("retry")).workflow_state == "Done"
    assert [request.messages[-1].text for request in model.requests[:-1]] == ["good 0", "good 1", "good 1", "good 2"]


async def test_the_same_command_retries_and_a_changed_file_starts_anew(tmp_path):
    for content in (many(3), CLEAN):
        with pytest.raises(AgentError, match="No credit"):
            await run(model_of(judge, ModelError("No credit.")), job_for(tmp_path, content, concurrency=1))
    await run(model := model_of(), job := job_for(tmp_path, CLEAN))
    assert (table(job), len(model.requests)) == (LABELLED, 2)


async def test_the_journal_grows_by_the_same_few_events_for_each_batch(tmp_path):
    sizes = []
    for batches in (1, 2, 4):
        job = job_for(tmp_path, many(batches * BATCH))
        async with AgentHost(make_agent(model_of(), job), store=SQLiteStore(job.folder / "j.db")) as host:
            await (await host.open("job")).start()
            sizes.append(len(await host.archive.events("job")))
    assert sizes[2] - sizes[1] == 2 * (sizes[1] - sizes[0]) < 20


def test_a_resume_after_kill_9_redoes_no_finished_row(tmp_path):
    shell, job = Shell(tmp_path, example("data_pipeline")), job_for(tmp_path, many(BATCH + 50))
    arguments, asked = ("in.csv", "-o", "out.csv"), []

    def reply(request):
        asked.append(request.json["messages"][-1]["content"])
        return stream(HANG) if BATCH + 20 < len(asked) <= BATCH + 24 else answer(verdict(asked[-1]))

    with shell.use(WireServer(reply)):
        with shell.start(*arguments) as process:
            until(lambda: len(asked) == BATCH + 24)
            process.kill()
        with closing(sqlite3.connect(job.folder / "rows.db")) as database:
            finished = {text for (text,) in database.execute("SELECT text FROM rows WHERE sentiment IS NOT NULL")}
        shell.run(*arguments)
    repeated = {text for text, times in Counter(asked).items() if times > 1}
    assert (len(finished), len(repeated), finished & repeated) == (BATCH + 20, 4, set())
    assert table(job)[1:] == [[f"good {n}", "positive", ""] for n in range(BATCH + 50)]


def test_it_never_overwrites_its_source(tmp_path):
    job = job_for(tmp_path, CLEAN)
    Shell(tmp_path, example("data_pipeline")).run("in.csv", "-o", "./in.csv", status=2)
    assert job.source.read_text("utf-8") == CLEAN
