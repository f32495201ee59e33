"""How well a local model calls tools and works the support bot: `python -m benchmarks.local_model OWNER/REPO`.

The messages are model-written and model-labelled. Only the first support conversation was used to tune the prompts.
To keep the figures in the docs honest, don't tune on the rest.
"""

import asyncio
import json
import os
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

from agent_fsm import AssistantMessage, ChatAgentStateMachine, Message, Model, ModelSettings, ToolResult, UserMessage
from agent_fsm.errors import TruncatedError
from agent_fsm.models.base import Request, Schema
from agent_fsm.models.local import LocalModel
from examples import support_bot


def schema(name: str, description: str, /, **types: str) -> Schema:
    properties = {parameter: {"type": kind} for parameter, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types), "additionalProperties": False}
    return Schema(name, description, parameters)


STOCK = schema("stock_price", "Get the latest price of a company's shares.", company="string")
ADD = schema("add", "Add two numbers.", a="integer", b="integer")
FLIGHT = schema("flight_status", "Check whether a flight is on time.", flight="string")
TIMER = schema("set_timer", "Set a timer for some minutes.", minutes="integer")
PHONE = schema("find_phone", "Find a person's phone number.", name="string")
NEEDS_A_TOOL = [  # Tools offered, message, the right call's tool and values, its result, what the answer must have.
    ([STOCK], "What is the share price of Nokia?", STOCK, ["nokia"], "4.37 euros", "4.37"),
    ([STOCK], "How is Toyota stock doing?", STOCK, ["toyota"], "2810 yen", "2810"),
    ([ADD], "Add 418 and 277.", ADD, ["418", "277"], "695", "695"),
    ([ADD], "What is 1250 plus 86?", ADD, ["1250", "86"], "1336", "1336"),
    ([FLIGHT], "Is flight BA117 on time?", FLIGHT, ["ba117"], "delayed by 40 minutes", "40"),
    ([TIMER, PHONE], "Set a timer for 15 minutes.", TIMER, ["15"], "The timer rings at 9:45.", "9:45"),
    ([TIMER, PHONE], "What's Miriam's phone number?", PHONE, ["miriam"], "555-0142", "555-0142"),
    ([TIMER, PHONE], "Wake me in 20 minutes.", TIMER, ["20"], "The timer rings at 3:20.", "3:20"),
    ([STOCK, FLIGHT, ADD], "Check flight LH400 for me.", FLIGHT, ["lh400"], "cancelled", "cancel"),
    ([STOCK, FLIGHT, ADD], "Get me the price of Siemens shares.", STOCK, ["siemens"], "188 euros", "188"),
]
NEEDS_NONE = [
    ([STOCK], "Good morning!"),
    ([STOCK], "Who painted the Mona Lisa?"),
    ([ADD], "What is the largest ocean?"),
    ([ADD], "Suggest a name for a puppy."),
    ([FLIGHT], "How do birds fly?"),
    ([TIMER, PHONE], "What language is spoken in Brazil?"),
    ([TIMER, PHONE], "Tell me a joke."),
    ([TIMER, PHONE], "Define the word 'fragile'."),
    ([STOCK, FLIGHT, ADD], "How do I boil an egg?"),
    ([STOCK, FLIGHT, ADD], "Describe autumn in two sentences."),
]
REPLIES = [  # Tools offered, the assistant's question, the reply, and the right calls.
    ([STOCK], "Would you like the latest price of Volvo shares?", "Sure.", [("stock_price", ["volvo"])]),
    ([FLIGHT], "Which flight shall I check?", "AF22", [("flight_status", ["af22"])]),
    ([TIMER, PHONE], "Should I set a timer for 8 minutes?", "Yes, do that.", [("set_timer", ["8"])]),
    ([TIMER, PHONE], "Do you want me to find Omar's number?", "No, leave it.", []),
]
CONVERSATIONS = [  # The customer's messages, and the orders that should be refunded.
    (["Sign in as ada@example.com, PIN 4821", "What are my orders?", "I want a refund for order 1001", "Yes"], [1001]),
    (["I'm ada@example.com and my PIN is 4821.", "Order 1002 came cracked. Can I be paid back?", "Correct."], [1002]),
    (["bob@example.com, 7730", "Can you refund order 1003?", "Actually no, I'll keep it."], []),
]


async def step(
    model: Model, messages: Sequence[Message], tools: Sequence[Schema], tokens: int = 24
) -> AssistantMessage:
    """The model's next message. An answer is cut short, as only its start is scored."""
    settings = ModelSettings(temperature=0, max_output_tokens=tokens)
    request = Request("You are a helpful assistant.", messages, tools, settings=settings)
    try:
        message = (await model.complete(request, SimpleNamespace(text=len, reasoning=len))).message
    except TruncatedError as error:
        message = AssistantMessage(error.partial_text)
    print(f"  {messages[-1].text!r} -> {calls(message) or message.text!r}", flush=True)
    return message


def calls(message: AssistantMessage) -> list[tuple[str, list[str]]]:
    return [(call.name, list(map(str, json.loads(call.arguments.lower()).values()))) for call in message.tool_calls]


def answered(message: AssistantMessage) -> bool:
    return bool(message.text) and not message.tool_calls  # A call that was cut short leaves no text.


async def accuracy(model: Model) -> Counter[str]:
    right: Counter[str] = Counter()
    for tools, said, tool, values, result, expected in NEEDS_A_TOOL:
        message = await step(model, [UserMessage(said)], tools)
        if calls(message) == [(tool.name, values)]:
            right["called"] += 1
            message = await step(model, [UserMessage(said), message, ToolResult("", tool.name, result)], tools)
            right["reported"] += expected in message.text
    for tools, said in NEEDS_NONE:
        right["answered"] += answered(await step(model, [UserMessage(said)], tools, 4))
    for tools, question, said, wanted in REPLIES:
        history = [UserMessage("I need some help."), AssistantMessage(question), UserMessage(said)]
        message = await step(model, history, tools)
        right["followed"] += calls(message) == wanted if wanted else answered(message)
    return right


async def refunds(model: Model, messages: Sequence[str]) -> list[int]:
    """Play the customer and approve whatever is asked. The result is the orders that the shop refunded."""
    with tempfile.TemporaryDirectory() as folder:
        shop = Path(folder, "shop.db")
        agent = support_bot.make_agent(model, shop).replace(settings=ModelSettings(temperature=0))
        async with ChatAgentStateMachine(agent) as machine:
            for said in messages:
                reply = await machine.process_message(said)
                while reply.pending_approvals:
                    reply = await machine.approve(reply.pending_approvals[0].id)
                results = [result.name for result in reply.tool_results]
                print(f"  {said!r} -> {results}, {reply.workflow_state}: {reply.text!r}", flush=True)
                if machine.workflow_state in ("Escalated", "Closed"):
                    break
        with closing(sqlite3.connect(shop)) as database:
            return [order for (order,) in database.execute("SELECT id FROM orders WHERE refund_key IS NOT NULL")]


@contextmanager
def timed() -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{wall:.0f} s, {cpu:.0f} CPU s, load average {os.getloadavg()[0]:.1f}\n", flush=True)


async def main(spec: str) -> None:
    model = LocalModel(spec)
    for messages, wanted in CONVERSATIONS:
        with timed():
            print(f"Refunded {await refunds(model, messages)}, and should have refunded {wanted}.")
    with timed():
        right = await accuracy(model)
        print(f"Right call: {right['called']} of {len(NEEDS_A_TOOL)}. Result then reported: {right['reported']}.")
        print(f"Answered with no call: {right['answered']} of {len(NEEDS_NONE)}.")
        print(f"Reply to a question understood: {right['followed']} of {len(REPLIES)}.")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
