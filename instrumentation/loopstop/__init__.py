"""Loopstop traces LLM agents, notices when they stop making progress, and stops them.

Call `loopstop.init()`, or change nothing and start the agent with `loopstop run -- python agent.py`.
"""

from loopstop._internal.api import Session, context_headers, init, session, tool
from loopstop._internal.errors import AgentKilled, BudgetExceeded, RateLimited
from loopstop._internal.guards.api import AntiInfiniteLoop, prompt_rules, report_progress, sanitise

__all__ = [
    "AgentKilled",
    "AntiInfiniteLoop",
    "BudgetExceeded",
    "RateLimited",
    "Session",
    "context_headers",
    "init",
    "prompt_rules",
    "report_progress",
    "sanitise",
    "session",
    "tool",
]
