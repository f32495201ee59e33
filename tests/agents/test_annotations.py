"""Annotations as they are written today: unquoted though not yet defined, behind `type`, or imported lazily."""

from fractions import Fraction
from typing import TYPE_CHECKING, Annotated

import pytest
from pydantic import BaseModel

from agent_fsm import AgentHost, Branch, ChatAgentStateMachine, Context, State, Transition, Workflow, errors, tool
from agent_fsm.testing import call
from tests.support import agent_for, echo, machine_for

if TYPE_CHECKING:
    from decimal import Decimal as OnlyForTypes

type City = Annotated[str, "Its English name."]
type Many[T] = list[T]
type Ours = Context[dict]


def properties(function):
    return tool(function).signature.schema.json_schema["properties"]


async def test_a_contexts_parameters_need_exist_only_for_the_type_checker():
    def look(context: Context[OnlyForTypes], key: str) -> OnlyForTypes:
        return context.deps[key]

    machine = machine_for(call("look", key="a"), echo, tools=[look], deps={"a": "found"})
    assert (await machine.process_message("Go.")).text == "re: found"


def test_a_parameter_whose_type_does_not_exist_is_refused_by_name():
    def pay(amount: OnlyForTypes): ...

    with pytest.raises(errors.ConfigurationError, match=r"'pay' can't be a tool.*OnlyForTypes"):
        agent_for(tools=[pay])


def test_a_type_may_be_defined_after_the_tool():
    @tool
    def ship(parcel: Parcel): ...

    class Parcel(BaseModel):
        grams: int

    assert list(properties(ship)["parcel"]["properties"]) == ["grams"]


@pytest.mark.parametrize("annotation", ["Fraction", "'Fraction'"])
def test_a_lazily_imported_type_is_loaded(annotation):
    names = {}
    exec(f"lazy from fractions import Fraction\ndef halve(share: {annotation}): ...", names)
    assert tool(names["halve"]).signature.parse('{"share": "1/2"}') == {"share": Fraction(1, 2)}


def test_an_alias_means_what_it_stands_for():
    def plan(context: Ours, start: City, stops: Many[City]): ...

    found = properties(plan)
    assert list(found) == ["start", "stops"]
    assert found["start"]["description"] == found["stops"]["description"] == "Its English name."


async def test_branches_gather_into_a_list_behind_an_alias():
    class Data(BaseModel):
        answers: Many[str | None] = []

    worker = agent_for("one", errors.ModelError("No."))
    branch = Branch(worker, each=lambda _: ["a", "b"], into="answers", optional=True)
    workflow = Workflow([State("Ask", branches=[branch], concurrency=1)], data=Data)
    machine = ChatAgentStateMachine(agent_for(workflow=workflow))
    await machine.start()
    assert machine.workflow_data.answers == ["one", None]


async def test_the_annotations_of_other_functions_are_never_evaluated():
    heard = []

    def is_ready(data: OnlyForTypes) -> OnlyForTypes:
        return True

    def enter(context: OnlyForTypes): ...

    def memory(messages: OnlyForTypes):
        return messages

    def on_reply(id: OnlyForTypes, reply: OnlyForTypes):
        heard.append(reply.text)

    states = [State("A"), State("B", on_enter=enter, instructions="Talk.")]
    moves = [Transition("go", "A", "B", by="auto", guard=is_ready), Transition("back", "B", "A", by="app")]
    agent = agent_for("Hello.", workflow=Workflow(states, moves), memory=memory)
    async with AgentHost(agent, on_reply=on_reply) as host:
        await (await host.open("c")).process_message("Hi.")
    assert heard == ["Hello."]


async def test_a_frozendict_is_data():
    def look(context: Context):
        return [frozendict(by=context.metadata["user"]["name"])]

    machine = machine_for(call("look"), echo, tools=[look])
    reply = await machine.process_message("Go.", metadata=frozendict(user=frozendict(name="ada")))
    assert reply.text == 're: [{"by":"ada"}]'


def test_an_alias_may_name_itself():
    type Tree = dict[str, Tree] | int

    def count(tree: Tree): ...

    assert tool(count).signature.parse('{"tree": {"a": {"b": 1}}}') == {"tree": {"a": {"b": 1}}}


type Text = str


async def test_an_alias_of_str_is_plain_text():
    reply = await machine_for("Not JSON.", output_type=Text).process_message("Go.")
    assert reply.output == "Not JSON."


def test_a_data_model_that_names_what_is_not_defined_is_refused_at_once():
    class Bill(BaseModel):
        total: OnlyForTypes | None = None

    with pytest.raises(errors.ConfigurationError, match="Bill uses 'OnlyForTypes'"):
        agent_for(workflow=Workflow([State("Only")], data=Bill))


class Early(BaseModel):
    later: Later | None = None


EARLY = Workflow([State("Only", run=lambda context: str(context.data.later))], data=Early)


class Later(BaseModel):
    pass


async def test_a_data_model_may_name_one_that_is_defined_after_the_workflow():
    assert (await machine_for(workflow=EARLY).process_message("Go.")).text == "None"


def template(_):
    return t"Help {1}."


@pytest.mark.parametrize(
    "state",
    [
        State("Only", instructions=template),
        State("Only", prompt=template),
        State("Only", run=template),
        State("Only", branches=[Branch(agent_for(echo), task=template)]),
    ],
)
async def test_a_t_string_is_not_taken_for_text(state):
    with pytest.raises(errors.CallbackError, match="returned a t-string"):
        await machine_for(echo, workflow=Workflow([state])).process_message("Go.")


async def test_a_tool_cannot_send_a_t_string():
    def look():
        return template(None)

    reply = await machine_for(call("look"), echo, tools=[look]).process_message("Go.")
    assert "a value of type Template can't be sent" in reply.text
