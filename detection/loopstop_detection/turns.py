"""Hand-offs that show only as a change of agent."""

from loopstop_detection.recent import keep
from loopstop_detection.step import HANDOFF, Step

_PARENTS = 64


class Turns:
    """The weakest evidence of a hand-off. It holds no message, so it is counted but proves no loop."""

    def __init__(self) -> None:
        # The agent that last finished under each parent, and when.
        self._last: dict[str, tuple[str, int]] = {}
        self._has_better = False

    def handoff_before(self, step: Step) -> Step | None:
        """The hand-off that gave this agent its turn, unless spans or messages tell of hand-offs too."""
        self._has_better |= step.kind is HANDOFF or step.turn is not None
        if self._has_better or not (step.takes_turns and step.parent_id and step.agent):
            return None
        giver, end_ns = self._last.get(step.parent_id, (step.agent, 0))
        keep(self._last, step.parent_id, (step.agent, step.end_ns), _PARENTS)
        if giver == step.agent or end_ns > step.start_ns:
            return None
        handoff = step.implied()
        handoff.agent = giver
        handoff.call_tool(f"transfer_to_{step.agent}")
        return handoff
