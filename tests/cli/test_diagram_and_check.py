import pytest

from agent_fsm.core.lifecycle import LIFECYCLE
from agent_fsm.diagram import Diagram
from tests.cli import bots
from tests.wire_server import answer, tool_calls


@pytest.fixture
def verified(shell, serve):
    """A store with one conversation in Verified and one in Open."""
    serve(tool_calls(("verify", "{}")), answer("Welcome."))
    for id in ("ada", "bob"):
        shell.run("chat", "bots:desk", "--store", "s.db", "-c", id, input="Hello.")


def test_diagram_prints_the_lifecycle_or_the_workflow(shell):
    assert shell.run("diagram").stdout == shell.run("diagram", "bots:agent").stdout == Diagram(LIFECYCLE).mermaid
    assert shell.run("diagram", "bots:desk", "--format", "dot").stdout == Diagram(bots.desk.workflow.chart).dot


def test_diagram_saves_in_the_format_that_was_named(shell):
    shell.run("diagram", "-o", "pictures/chart.svg")
    shell.run("diagram", "-o", "chart", "--format", "dot")
    assert (shell.folder / "pictures/chart.svg").read_text().startswith("<svg")
    assert (shell.folder / "chart.dot").read_text() == Diagram(LIFECYCLE).dot
    assert "does not match" in shell.refusal("diagram", "-o", "chart.svg", "--format", "dot")
    assert "-o FILE.png" in shell.refusal("diagram", "--format", "png")
    assert "Can't write" in shell.refusal("diagram", "-o", "bots.py/chart.mmd")


def test_diagram_marks_a_stored_conversations_path(shell, verified):
    options = ["-c", "ada", "--store", "s.db", "--format", "dot"]
    assert "finish \N{MULTIPLICATION SIGN}1" in shell.run("diagram", *options).stdout
    for target, state in [("bots:desk", "Verified"), ("bots:renamed", "Known")]:
        dot = shell.run("diagram", target, *options).stdout
        assert "verify \N{MULTIPLICATION SIGN}1" in dot
        assert state in next(line for line in dot.splitlines() if 'class="current' in line)


def test_check_says_what_was_proved(shell):
    shown = shell.run("check", "bots:desk").stdout
    assert "3 states, 3 transitions" in shown and "'pay' only after 'Verified'" in shown
    assert "no workflow" in shell.run("check", "bots:agent").stdout
    assert "--store" in shell.refusal("check", "bots:desk", "--migrate")


def test_check_prints_the_path_that_breaks_a_rule(shell):
    file = shell.folder / "bots.py"
    file.write_text(file.read_text().replace('only_after(pay, "Verified")', 'only_after("Done", "Verified")'))
    line = shell.refusal("check", "bots:desk")
    assert "bots.py:" in line and "Open --close--> Done" in line


def test_check_finds_stranded_conversations_and_migrates_the_renamed(shell, verified):
    assert "2 stored conversations" in shell.run("check", "bots:desk", "--store", "s.db").stdout
    shown = shell.run("check", "bots:changed", "--store", "s.db", "--migrate", status=1).stdout
    assert "'ada' is in 'Verified', which no longer exists" in shown and "bob" not in shown

    assert "is renamed to 'Known'" in shell.run("check", "bots:renamed", "--store", "s.db").stdout
    assert "\tVerified\t" in shell.run("conversations", "list", "--store", "s.db").stdout
    assert "Moved 'ada'" in shell.run("check", "bots:renamed", "--store", "s.db", "--migrate").stdout
    assert "\tKnown\t" in shell.run("conversations", "list", "--store", "s.db").stdout


def test_check_finds_data_that_no_longer_fits(shell):
    source = """
from pydantic import BaseModel
from agent_fsm import Agent, State, Transition, Workflow
from agent_fsm.testing import ScriptedModel

class Data(BaseModel):
    order: FIELD

workflow = Workflow([State("A"), State("Z", final=True)], [Transition("end", "A", "Z")], data=Data)
agent = Agent(ScriptedModel(["Hi."]), workflow=workflow)
"""
    (shell.folder / "old.py").write_text(source.replace("FIELD", 'str = "none"'))
    (shell.folder / "new.py").write_text(source.replace("FIELD", "int = 0"))
    shell.run("chat", "old:agent", "--store", "s.db", "--conversation", "ada", input="hi\n")
    assert "needed no change" in shell.run("check", "old:agent", "--store", "s.db").stdout
    assert "does not fit Data: order" in shell.run("check", "new:agent", "--store", "s.db", status=1).stdout


def test_check_passes_over_other_agents_and_migrates_a_former_name(shell):
    source = """
from agent_fsm import Agent
from agent_fsm.testing import ScriptedModel

old = Agent(ScriptedModel(["Hi."]), name="old")
other = old.replace(name="other")
new = old.replace(name="new", former_names=["old"])
"""
    (shell.folder / "named.py").write_text(source)
    chat = ("--store", "s.db", "--conversation", "ada")
    shell.run("chat", "named:old", *chat, input="hi\n")
    assert "belongs to the agent 'old'" in shell.refusal("chat", "named:other", *chat)
    assert "Passed over 1 conversation" in shell.run("check", "named:other", "--store", "s.db", "--migrate").stdout
    assert "'ada' has the former name 'old'" in shell.run("check", "named:new", "--store", "s.db").stdout
    assert "Gave 'ada' to the agent 'new'" in shell.run("check", "named:new", "--store", "s.db", "--migrate").stdout
    assert "belongs to the agent 'new'" in shell.run("conversations", "show", "ada", "--store", "s.db").stdout


FAMILY = """
from agent_fsm import Agent, Branch, State, Transition, Workflow, tool
from agent_fsm.testing import ScriptedModel, call

pay = tool(lambda: "Paid.", name="pay", needs_approval=ASKS)
end = State("End", final=True)
paying = Workflow([State("NAME", tools=[pay]), end], [Transition("end", "NAME", "End")])
clerk = Agent(ScriptedModel([call("pay"), "Paid."]), workflow=paying)
caller = Agent(ScriptedModel([call("clerk", task="Pay."), "Done."]), tools=[clerk.as_tool("clerk", "Pays.")])


def fan(*agents):
    states = [State("Work", branches=[Branch(each) for each in agents]), end]
    return Agent(ScriptedModel(["OK."]), workflow=Workflow(states, [Transition("done", "Work", "End", by="auto")]))


outer, wider = fan(caller), fan(caller, clerk)
"""


@pytest.mark.parametrize("waits", [True, False])
def test_check_follows_the_children_that_a_conversation_still_waits_for(shell, waits):
    for module, state in [("old", "Paying"), ("new", "Settling")]:
        (shell.folder / f"{module}.py").write_text(FAMILY.replace("NAME", state).replace("ASKS", str(waits)))
    shell.run("chat", "old:outer", "--store", "s.db", "--conversation", "ada", input="Pay.\n", status=int(waits))
    assert "1 stored conversation needed no change" in shell.run("check", "old:outer", "--store", "s.db").stdout
    shown = shell.run("check", "new:outer", "--store", "s.db", status=int(waits)).stdout
    assert ("is in 'Paying', which no longer exists" in shown) is waits
    shown = shell.run("check", "old:wider", "--store", "s.db", status=int(waits)).stdout
    assert ("whose branches have changed" in shown) is waits


RENAMING = """
from uuid import UUID, uuid4
from pydantic import BaseModel, Field, model_validator
from agent_fsm import Agent, State, Transition, Workflow
from agent_fsm.testing import ScriptedModel

class OldLine(BaseModel):
    sku: str = "a"
    note: str = "fragile"

class Old(BaseModel):
    total: int = 0
    lines: list[OldLine] = [OldLine(), OldLine()]

class Line(BaseModel):
    sku: str = ""

class Careless(BaseModel):
    amount: int = 0
    lines: list[Line] = []
    reference: UUID = Field(default_factory=uuid4)

class Careful(Careless):
    lines: list[OldLine] = []

    @model_validator(mode="before")
    @classmethod
    def read_old_names(cls, data):
        return {"amount": data["total"], **data} if "total" in data else data

def make(data):
    workflow = Workflow([State("A"), State("Z", final=True)], [Transition("end", "A", "Z")], data=data)
    return Agent(ScriptedModel(["Hi."]), workflow=workflow)

old, careless, careful = map(make, [Old, Careless, Careful])
"""


def test_check_names_the_stored_values_that_a_new_data_model_would_drop(shell):
    (shell.folder / "shop.py").write_text(RENAMING)
    shell.run("chat", "shop:old", "--store", "s.db", "--conversation", "ada", input="hi\n")
    said = shell.run("check", "shop:careless", "--store", "s.db").stdout
    assert "Careless ignores 'total' in 1 conversation" in said
    assert "Careless ignores 'lines.note' in 1 conversation" in said
    assert "ignores" not in shell.run("check", "shop:careful", "--store", "s.db").stdout
