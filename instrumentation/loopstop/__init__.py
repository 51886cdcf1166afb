"""Loopstop traces LLM agents, notices when they stop making progress, and stops them.

Call `loopstop.init()`, or change nothing and start the agent with `loopstop run -- python agent.py`.
"""

from loopstop._internal.api import Session, context_headers, init, session, tool
from loopstop._internal.errors import AgentKilled, BudgetExceeded

__all__ = ["AgentKilled", "BudgetExceeded", "Session", "context_headers", "init", "session", "tool"]
