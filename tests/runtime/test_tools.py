import asyncio
import enum
import functools
import threading
from datetime import date, timedelta
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from agent_fsm import (
    Approval,
    Archive,
    Context,
    LimitError,
    Limits,
    MemoryStore,
    SQLiteStore,
    State,
    ToolCall,
    ToolError,
    Workflow,
    errors,
    events,
    tool,
)
from agent_fsm.testing import call
from tests.support import Gate, agent_for, assert_sound, journal, machine_for, requests, texts


async def result_of(function, line=None, **settings):
    machine = machine_for(line or call(function.__name__), "done", tools=[function], **settings)
    (result,) = (await machine.process_message("go")).tool_results
    assert requests(machine)[1].messages[-1] == result
    return result


async def test_the_schema_comes_from_the_signature_and_the_docstring():
    def search(
        query: str, context: Context, limit: Annotated[int, Field(gt=0)] = 5, order: Literal["new", "old"] = "new"
    ):
        """Search the papers.

        Args:
            query: Words to look for.
        """

    machine = machine_for("ok", tools=[search])
    await machine.process_message("go")
    (schema,) = requests(machine)[0].tools
    assert (schema.name, schema.description) == ("search", "Search the papers.")
    assert schema.json_schema == {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "Words to look for."},
            "limit": {"type": "integer", "exclusiveMinimum": 0, "default": 5},
            "order": {"type": "string", "enum": ["new", "old"], "default": "new"},
        },
        "required": ["query"],
        "additionalProperties": False,
    }


class Colour(enum.Enum):
    RED = "red"


class Order(BaseModel):
    due: date
    colour: Colour


async def test_arguments_arrive_as_their_types_and_results_go_back_as_json():
    async def place(order: Order, schema: int, json: str = Field("x"), self=None):
        assert order == Order(due=date(2030, 1, 2), colour=Colour.RED)
        return {"order": order, "rest": (schema, json, self)}

    result = await result_of(place, call("place", order={"due": "2030-01-02", "colour": "red"}, schema="3"))
    assert result.text == '{"order":{"due":"2030-01-02","colour":"red"},"rest":[3,"x",null]}'


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ('{"n": 1', "Invalid JSON"),
        ("[1]", "not a list"),
        ('{"n": "x"}', "n: Input"),
        ('{"m": 1}', "m: Unexpected"),
        ("null", "must be"),
        ('{"x": "nan"}', "finite"),
    ],
)
async def test_a_call_with_bad_arguments_does_not_run_and_the_model_is_told_why(arguments, cause):
    ran = []

    def pay(n: int = 0, x: float = 0):
        ran.append(n)

    result = await result_of(pay, ToolCall("pay", arguments))
    assert result.is_error and cause in result.text and ran == []


async def test_an_unknown_tool_is_an_error_result_that_lists_the_real_ones():
    def real(): ...

    result = await result_of(real, call("imagined"))
    assert result.is_error and "'imagined'" in result.text and "real" in result.text


async def test_failure_is_a_flag_and_not_a_prefix():
    def read_log():
        return "Error: disk full"

    def refuse():
        raise ToolError("No such order.")

    assert (await result_of(read_log)).is_error is False
    refusal = await result_of(refuse)
    assert (refusal.is_error, refusal.text) == (True, "No such order.")


@pytest.mark.parametrize("kind", [KeyError, TimeoutError, errors.ModelError])
async def test_any_other_exception_is_logged_whole_and_only_its_type_is_kept(kind, caplog):
    def leak():
        raise kind("hunter2")

    machine = machine_for(call("leak"), "done", tools=[leak])
    (result,) = (await machine.process_message("go")).tool_results
    assert result.is_error and kind.__name__ in result.text
    assert "hunter2" in caplog.text and "hunter2" not in repr(await journal(machine))


async def test_a_cancellation_that_leaks_from_a_tool_is_its_failure_alone():
    async def careless():
        task = asyncio.create_task(asyncio.sleep(9))
        task.cancel()
        await task

    assert (await result_of(careless)).is_error


@pytest.mark.parametrize("value", [b"\xff", "half \ud83d", {"half": "\ud83d"}, float("nan")])
async def test_an_awkward_result_is_still_a_result(value):
    def give():
        return value

    result = await result_of(give)
    assert not result.is_error and result.text.encode()


async def test_a_lazy_result_is_read_and_may_fail():
    def lazy(n: int) -> OnlyForTypeCheckers:  # noqa: F821
        return (1 / divisor for divisor in [1, n])

    assert (await result_of(lazy, call("lazy", n=2))).text == "[1.0,0.5]"
    assert (await result_of(lazy, call("lazy", n=0))).is_error


async def test_a_generator_function_is_a_tool():
    def count(to: int):
        yield from range(to)

    assert (await result_of(count, call("count", to=2))).text == "[0,1]"


@pytest.mark.parametrize("setting", [{"tools": None}, {"retry": None}, {"max_steps": "9"}, {"memory": 10}])
def test_a_setting_of_the_wrong_type_is_refused_by_name(setting):
    with pytest.raises(errors.ConfigurationError, match=next(iter(setting))):
        agent_for(**setting)


async def test_a_sync_tool_runs_in_a_thread():
    def where():
        return threading.current_thread() is threading.main_thread()

    assert (await result_of(where)).text == "false"


async def test_methods_partials_and_wrapped_coroutines_are_tools():
    class Shop:
        @tool(idempotent=True)
        def stock(self, item: str):
            return f"{type(self).__name__} has {item}"

    async def fetch(url: str, key: str):
        return len(key)

    tools = [Shop().stock, functools.partial(fetch, key="secret"), tool(lambda: fetch("", "ab"), name="wrapped")]
    machine = machine_for([call("stock", item="tea"), call("fetch", url="u"), call("wrapped")], "ok", tools=tools)
    assert texts((await machine.process_message("go")).tool_results) == ["Shop has tea", "6", "2"]
    assert "secret" not in repr(requests(machine)[0].tools)
    assert Shop().stock("jam") == "Shop has jam"


def test_a_function_that_cannot_be_a_tool_is_refused_at_once():
    def spread(word, /): ...

    def opaque(lock: threading.Thread): ...

    def misspelt(x: Nope): ...  # noqa: F821

    twin = tool(lambda: 1, name="a"), tool(lambda: 2, name="a")
    for tools, cause in [
        ([spread], "by name"),
        ([opaque], "opaque"),
        ([misspelt], "Nope"),
        ([lambda: 1], "name="),
        (twin, "Two tools"),
        (["search"], "must be a function"),
        (spread, "is a list"),
    ]:
        with pytest.raises(errors.ConfigurationError, match=cause):
            agent_for(tools=tools)


@pytest.mark.parametrize(("concurrency", "finish_order"), [(1, "abc"), (3, "cba")])
async def test_results_are_recorded_as_they_land_and_shown_in_call_order(concurrency, finish_order):
    done = {name: asyncio.Event() for name in "abc"}

    async def work(name: str):
        if (place := finish_order.index(name)) > 0:
            await done[finish_order[place - 1]].wait()
        done[name].set()
        return name

    machine = machine_for([call("work", name=n) for n in "abc"], "ok", tools=[work])
    await machine.process_message("go", tool_concurrency=concurrency)
    assert "".join(event.result.text for event in await journal(machine, events.ToolFinished)) == finish_order
    assert texts(requests(machine)[1].messages[2:]) == ["a", "b", "c"]


async def test_by_default_one_tool_runs_at_a_time():
    log = []

    async def work(name: str):
        log.append(name)
        await asyncio.sleep(0.005)
        log.append(name)

    await machine_for([call("work", name=n) for n in "ab"], "ok", tools=[work]).process_message("go")
    assert log == ["a", "a", "b", "b"]


async def test_a_tool_that_times_out_has_an_unknown_outcome_and_the_turn_goes_on():
    release = threading.Event()

    @tool(timeout=0.02)
    async def slow():
        await Gate()()

    @tool(timeout=0.02)
    def stuck():
        release.wait(20)

    for function in (slow, stuck):
        result = await result_of(function)
        assert result.is_error and result.text.startswith("Outcome unknown") and "0.02 seconds" in result.text
    release.set()


async def test_a_long_result_is_cut_with_a_marker():
    def dump():
        return "x" * 200_000

    assert (
        await result_of(dump)
    ).text == "x" * 100_000 + "\n[Truncated: the first 100,000 of 200,000 characters are shown.]"
    assert len((await result_of(dump, limits=Limits(result_chars=None))).text) == 200_000


async def test_the_context_has_the_dependencies_the_ids_and_a_key_for_each_call():
    seen = []

    def look(context: Context[dict]):
        seen.append((context.deps, context.conversation_id, context.metadata, context.idempotency_key))

    machine = machine_for([call("look"), call("look")], "ok", tools=[look], deps={"db": 1})
    await machine.process_message("go", metadata={"sender": "ada"})
    assert seen[0][:3] == seen[1][:3] == ({"db": 1}, machine.id, {"sender": "ada"})
    assert seen[0][3] != seen[1][3]


@pytest.mark.parametrize(("options", "limit"), [({}, 20), ({"max_steps": 3}, 3)])
async def test_the_step_limit_ends_the_turn_exactly_there_with_valid_history(options, limit):
    ran = []

    async def again():
        ran.append(1)

    machine = machine_for(call("again"), repeat=True, tools=[again])
    with pytest.raises(LimitError, match=f"{limit} steps") as caught:
        await machine.process_message("go", **options)
    assert len(requests(machine)) == len(ran) == limit
    assert caught.value.history == machine.history
    assert_sound(await journal(machine))


async def test_with_tools_off_none_is_offered_and_none_runs():
    ran = []
    machine = machine_for(call("pay"), "ok", tools=[tool(lambda: ran.append(1), name="pay")])
    await machine.process_message("go", tools=False)
    assert not requests(machine)[0].tools and ran == []


async def test_a_servers_call_id_is_kept_only_while_it_is_unique():
    def same(_):
        return [ToolCall("noop", server_id="x"), ToolCall("noop", server_id="x")]

    machine = machine_for(same, same, "ok", tools=[tool(lambda: 0, name="noop")])
    await machine.process_message("go")
    calls = [call for message in machine.history if message.role == "assistant" for call in message.tool_calls]
    assert [call.server_id for call in calls] == ["x", None, None, None]
    assert len({call.id for call in calls}) == 4 and all(len(call.id) == 9 and call.id.isalnum() for call in calls)


async def test_a_tool_keeps_its_settings_under_partial_and_no_decorator_can_hide_them():
    @tool(needs_approval=True)
    def pay(ledger, amount: int):
        ledger.append(amount)

    machine = machine_for(call("pay", amount=5), "Paid.", tools=[functools.partial(pay, ledger := [])])
    await machine.approve((await machine.process_message("Pay.")).pending_approvals[0].id)
    assert ledger == [5]
    with pytest.raises(errors.ConfigurationError, match="Put @tool above"):
        machine_for(tools=[functools.wraps(pay)(lambda **arguments: pay(**arguments))])


def test_a_method_with_no_docstring_has_no_description():
    assert tool(Till().ring).signature.schema.description == ""


class Till:
    @tool
    def ring(self, amount: int):
        pass


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: machine_for(tools=[tool(lambda context: 0, name="t")]), "'context' needs a type"),
        (lambda: tool(print, timeout=timedelta(1)), "number of seconds"),
        (lambda: Limits(seconds=timedelta(1)), "must be a number"),
        (lambda: machine_for().set_response_callback("x"), "must be a function"),
        (lambda: asyncio.run(machine_for().approve(Approval("a", "t", {}))), "approval.id"),
        (lambda: Archive("chats.db"), "must be a Store"),
        (lambda: asyncio.run(Archive(MemoryStore()).prune(30)), "timedelta"),
        (lambda: SQLiteStore("sqlite:///chats.db"), "not a URL"),
        (lambda: Workflow([State("A")], [("go", "A", "A")]), "must be a Transition"),
    ],
)
def test_an_ordinary_mistake_is_named(mistake, cause):
    with pytest.raises(errors.AgentError, match=cause):
        mistake()
