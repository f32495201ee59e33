"""The code in the docs runs: a page's blocks in order, in one namespace, against a loopback model server."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import agent_fsm
from benchmarks import chart
from diagrams import pages
from docs import signatures
from tests.wire_server import WireServer, answer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if pages.blocks(page)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    with WireServer(answer("Hello", " there.")) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        command = [sys.executable, "-m", "tests.test_docs", page]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


def test_the_reference_names_every_event_and_error_and_the_readme_every_page():
    reference, readme = (ROOT / "docs/reference.md").read_text(encoding="utf-8"), PAGES[0].read_text(encoding="utf-8")
    for module, base in [(agent_fsm.events, agent_fsm.Event), (agent_fsm.errors, agent_fsm.AgentError)]:
        names = [name for name, kind in vars(module).items() if isinstance(kind, type) and issubclass(kind, base)]
        assert [name for name in names if f"`{name}`" not in reference] == []
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in readme] == []


def test_the_performance_chart_is_current():
    assert chart.PICTURE.read_text("utf-8") == chart.draw(), "Run `make diagrams`."


def test_the_page_of_signatures_is_current_and_has_every_public_name():
    page = signatures.PAGE.read_text("utf-8")
    assert page == signatures.write(), "Run `make diagrams`."
    in_the_reference = {"errors", "events", *vars(agent_fsm.errors), *vars(agent_fsm.events)}
    assert {*agent_fsm.__all__} <= {*re.findall(r"^### (\w+)", page, re.MULTILINE)} | in_the_reference


@pytest.mark.parametrize(
    ("word", "page"),
    [("FastAPI", "web-apps"), ("fan-out", "branches"), ("caching", "models"), ("regenerate", "editing")],
)
def test_a_word_that_people_search_for_is_in_a_heading_of_its_page(word, page):
    assert re.search(rf"^#+ .*{word}", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.MULTILINE | re.IGNORECASE)


def test_events_and_errors_are_modules_whichever_is_imported_first():
    for first in ("from agent_fsm.events import TurnEnded", "import agent_fsm.errors", "from agent_fsm import *"):
        code = f"{first}; import agent_fsm as a; assert (a.errors.ToolError, a.events.Event) == (a.ToolError, a.Event)"
        assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_every_public_name_has_a_docstring():
    public = {name: getattr(agent_fsm, name) for name in agent_fsm.__all__ if name != "Message"}
    assert [name for name, thing in public.items() if (thing.__doc__ or f"{name}(").startswith(f"{name}(")] == []


if __name__ == "__main__":
    for _ in pages.run(Path(sys.argv[1]), globals()):
        pass
