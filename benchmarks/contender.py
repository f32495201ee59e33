"""agent_fsm on its default settings, behind the interface that the framework comparison drives."""

from pydantic import BaseModel

from agent_fsm import Agent, AgentHost, Branch, OpenAIChat, SQLiteStore, State, TextDelta, Transition, Workflow


async def connect(base_url, tools, database):
    agent = Agent(OpenAIChat("scripted", base_url=base_url, api_key="none"), tools=tools)
    host = AgentHost(agent, store=SQLiteStore(database) if database else None)

    async def converse(conversation_id, text, on_token):
        machine = await host.open(conversation_id)
        async with machine.stream(text) as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    on_token(event.text)
        return events.reply.text

    return converse


async def cycle(base_url, database):
    class Counter(BaseModel):
        count: int = 0
        goal: int = 0

    async def begin(context):
        context.data.goal = context.metadata["goal"]

    async def add(context):
        context.data.count += 1

    def reached(data):
        return data.count == data.goal

    states = [State("Start", run=begin), *(State(name, run=add) for name in "ABC"), State("Done", final=True)]
    moves = [Transition("begin", "Start", "A", by="auto")]
    for name, following in zip("ABC", "BCA", strict=True):
        moves.append(Transition("stop", name, "Done", by="auto", guard=reached))
        moves.append(Transition("next", name, following, by="auto"))
    workflow = Workflow(states, moves, data=Counter, max_laps=None)
    agent = Agent(OpenAIChat("scripted", base_url=base_url, api_key="none"), workflow=workflow)
    host = AgentHost(agent, store=SQLiteStore(database) if database else None)

    async def run(conversation_id, goal):
        machine = await host.open(conversation_id)
        await machine.process_message("Count.", metadata={"goal": goal})
        return machine.workflow_data.count

    return run


async def fan_out(base_url, database):
    class Batch(BaseModel):
        tasks: list[str] = []
        answers: list[str] = []

    async def begin(context):
        context.data.tasks = context.metadata["tasks"]

    worker = Agent(OpenAIChat("scripted", base_url=base_url, api_key="none"))
    # The workload asks for all of its tasks at once.
    branch = Branch(worker, each=lambda batch: batch.tasks, into="answers")
    states = [State("Start", run=begin), State("Ask", branches=[branch], concurrency=None), State("Done", final=True)]
    moves = [Transition("ask", "Start", "Ask", by="auto"), Transition("join", "Ask", "Done", by="auto")]
    host = AgentHost(worker.replace(workflow=Workflow(states, moves, data=Batch)), store=SQLiteStore(database))

    async def run(conversation_id, tasks):
        machine = await host.open(conversation_id)
        await machine.process_message("Ask.", metadata={"tasks": tasks})
        return machine.workflow_data.answers

    return run
