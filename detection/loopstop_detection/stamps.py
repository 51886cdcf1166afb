"""The attributes that Loopstop's own library puts on spans."""

from dataclasses import dataclass

SESSION = "gen_ai.conversation.id"
USER = "user.id"
AGENT = "gen_ai.agent.name"
AGENT_PATH = "loopstop.agent.path"
DEPTH = "loopstop.agent.depth"
RUN = "loopstop.run.id"
BRANCH = "loopstop.branch.id"
# On a request that a graph's cycle has come back to, and that asks nothing new.
AGAIN = "loopstop.branch.again"
STREAM = "loopstop.stream.id"
SEQUENCE = "loopstop.stream.sequence"
FINDING = "loopstop.finding"
STOP = "loopstop.stop"
# Any sender may put this on a tool span.
STATE = "loopstop.state"
# On the resource.
MODE = "loopstop.mode"


@dataclass(slots=True)
class Stamp:
    """Where a span belongs, as told by the process that made it.

    A stream is one process's spans of one session, numbered from 1 as they end. Numbers given at the start
    could not tell a lost span from one that is still open.
    """

    run: str
    branch: str
    agent_path: tuple[str, ...]
    stream: str
    sequence: int
    depth: int = 0
    observing: bool = False
    again: bool = False
