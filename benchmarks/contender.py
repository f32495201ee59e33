"""agent_fsm on its default settings, behind the interface that the framework comparison drives."""

from agent_fsm import Agent, AgentHost, OpenAIChat, SQLiteStore, TextDelta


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
