"""The public names. Import them from `agent_fsm`."""

from agent_fsm import errors, events
from agent_fsm.agents.agent import Agent
from agent_fsm.agents.content import File, Image
from agent_fsm.agents.context import Context
from agent_fsm.agents.goals import goal
from agent_fsm.agents.hooks import Cancel, Deny, Hooks
from agent_fsm.agents.limits import Limits
from agent_fsm.agents.memory import Summary, Window
from agent_fsm.agents.prices import Price
from agent_fsm.agents.reply import Reply
from agent_fsm.agents.retry import RetryPolicy
from agent_fsm.agents.tools import tool
from agent_fsm.core.attachments import Attachment
from agent_fsm.core.errors import (
    AgentError,
    BusyError,
    ChartError,
    IllegalTransitionError,
    LimitError,
    ModelError,
    QueueFullError,
    ToolError,
    TransientModelError,
    TurnCancelledError,
)
from agent_fsm.core.events import Approval, Event, ProgressDelta, ReasoningDelta, StateChanged, Status, TextDelta
from agent_fsm.core.exchanges import Exchange
from agent_fsm.core.lifecycle import AgentState
from agent_fsm.core.messages import AssistantMessage, Citation, Message, ToolCall, ToolResult, Usage, UserMessage
from agent_fsm.core.workflow.definition import Workflow
from agent_fsm.core.workflow.parts import Branch, History, State, Transition
from agent_fsm.core.workflow.rules import never_after, only_after, only_between
from agent_fsm.models.base import Model, ModelSettings
from agent_fsm.models.chat import OpenAIChat
from agent_fsm.models.claude import AnthropicMessages
from agent_fsm.models.records import ModelCall
from agent_fsm.models.responses import OpenAIResponses
from agent_fsm.runtime.archive import Archive
from agent_fsm.runtime.host import AgentHost
from agent_fsm.runtime.machine import ChatAgentStateMachine
from agent_fsm.runtime.single import run_once
from agent_fsm.runtime.tickets import Ticket
from agent_fsm.stores.base import Query, Store
from agent_fsm.stores.memory import MemoryStore
from agent_fsm.stores.postgres import PostgresStore
from agent_fsm.stores.sqlite import SQLiteStore

Agent.runner = run_once

__all__ = [
    "Agent",
    "AgentError",
    "AgentHost",
    "AgentState",
    "AnthropicMessages",
    "Approval",
    "Archive",
    "AssistantMessage",
    "Attachment",
    "Branch",
    "BusyError",
    "Cancel",
    "ChartError",
    "ChatAgentStateMachine",
    "Citation",
    "Context",
    "Deny",
    "Event",
    "Exchange",
    "File",
    "History",
    "Hooks",
    "IllegalTransitionError",
    "Image",
    "LimitError",
    "Limits",
    "MemoryStore",
    "Message",
    "Model",
    "ModelCall",
    "ModelError",
    "ModelSettings",
    "OpenAIChat",
    "OpenAIResponses",
    "PostgresStore",
    "Price",
    "ProgressDelta",
    "Query",
    "QueueFullError",
    "ReasoningDelta",
    "Reply",
    "RetryPolicy",
    "SQLiteStore",
    "State",
    "StateChanged",
    "Status",
    "Store",
    "Summary",
    "TextDelta",
    "Ticket",
    "ToolCall",
    "ToolError",
    "ToolResult",
    "TransientModelError",
    "Transition",
    "TurnCancelledError",
    "Usage",
    "UserMessage",
    "Window",
    "Workflow",
    "errors",
    "events",
    "goal",
    "never_after",
    "only_after",
    "only_between",
    "tool",
]
