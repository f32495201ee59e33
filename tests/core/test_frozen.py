import copy
import dataclasses
import inspect
import pickle

import pytest

from agent_fsm import AssistantMessage, StateChanged, TextDelta, ToolCall, UserMessage

VALUES = [UserMessage("Hi."), AssistantMessage("", (ToolCall("look"),)), StateChanged("A", "go", "B", seq=3)]


@pytest.mark.parametrize("value", VALUES)
def test_it_is_an_ordinary_frozen_dataclass(value):
    name = dataclasses.fields(value)[0].name
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, name, None)
    with pytest.raises(dataclasses.FrozenInstanceError):
        delattr(value, name)
    copies = [pickle.loads(pickle.dumps(value)), copy.deepcopy(value), copy.replace(value), dataclasses.replace(value)]
    assert {*copies} == {value} and {*map(type, copies)} == {type(value)}


def test_its_parameters_are_those_of_a_dataclass():
    signature = "(text, attempt, *, seq=0, time=0.0, message_id=None, continues=None, agent=None)"
    assert str(inspect.signature(TextDelta)) == signature
    with pytest.raises(TypeError, match=r"UserMessage.__init__\(\) missing .* 'text'"):
        UserMessage()


def test_an_application_can_subclass_it():
    class Plain(UserMessage): ...

    @dataclasses.dataclass(frozen=True)
    class Signed(UserMessage):
        by: str = ""

    assert (type(Plain("Hi.")), Plain("Hi.").text, Plain("Hi.").images) == (Plain, "Hi.", ())
    assert (Signed("Hi.", by="ada").text, Signed("Hi.", by="ada").by) == ("Hi.", "ada")
