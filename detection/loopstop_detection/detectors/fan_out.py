"""One result or one reply that sets off a great many calls."""

import re
from dataclasses import dataclass

from loopstop_detection.clocks import latest
from loopstop_detection.detectors.base import Detection, Detector, Judged, listed
from loopstop_detection.findings import Mark
from loopstop_detection.policy import Policy
from loopstop_detection.step import DELEGATION, MODEL, TOOL, Step
from loopstop_detection.text import LONGEST_RESPELLED, parse_json

_OPENING = 65_536
_BETWEEN_OBJECTS = re.compile(r"\},\s*+\{")
_BETWEEN_STRINGS = re.compile(r'",\s*+"')


@dataclass(slots=True)
class _Source:
    mark: Mark
    tool: str
    items: int
    # Whether it is surely a list of things, and not just a text of many lines.
    is_list: bool
    answers: int = 0
    sub_agents: int = 0
    last_tool: str = ""
    tool_calls: int = 0


class FanOut(Detector):
    """Catches a long list whose items each get a model call, a tool call or a sub-agent, and one reply
    that asks for as many calls.

    Spares a long list that the agent only reads, and a long run that no list set off. Working through a list
    is often what was wanted, which is why this only warns by default.
    """

    name = "fan_out"
    # Each item's model call has a prompt of its own, so one fan-out is many runs.
    watches = "session"

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._source: _Source | None = None
        self._end_ns = 0

    def observe(self, judged: Judged) -> Detection | None:
        step, limit = judged.step, judged.rules.detectors.fan_out.calls
        # A person who comes back after a pause is not working through the list.
        if (
            step.turn
            and step.turn.prompt
            and step.start_ns - self._end_ns >= judged.rules.pacing.seconds * 1e9
        ):
            self._source = None
        self._end_ns = latest(self._end_ns, step.end_ns)
        if step.reply and len(step.reply.calls) >= limit:
            return Detection(f"one reply asked for {len(step.reply.calls):,} tool calls", [judged.mark])
        source = self._source
        if source and (set_off := _count(source, step)) and set_off[0] >= limit:
            self._source = None
            what = f"one result of {listed([source.tool])}, with {source.items:,} items,"
            message = f"{what} set off {limit:,} {set_off[1]}"
            return Detection(message, [source.mark, judged.mark], last_progress=source.mark)
        if step.result and not (source and source.is_list and step.tool == source.last_tool != source.tool):
            items, is_list = _items(step.result, limit)
            if items >= limit:
                self._source = _Source(judged.mark, step.tool, items, is_list)
        return None


def _count(source: _Source, step: Step) -> tuple[int, str] | None:
    if step.kind is DELEGATION:
        source.sub_agents += 1
        return source.sub_agents, "sub-agents"
    if step.kind is MODEL and not (step.reply and step.reply.calls):
        source.answers += 1
        return source.answers, "model calls"
    if step.kind is TOOL and source.is_list:
        source.last_tool = step.tool
        source.tool_calls += 1
        return source.tool_calls, "tool calls"
    return None


def _times(joint: re.Pattern[str], result: str) -> int:
    """A text is spaced alike throughout, and plain text is counted much faster than a pattern."""
    first = joint.search(result, 0, _OPENING)
    return result.count(first.group()) if first else 0


def _items(result: str, enough: int) -> tuple[int, bool]:
    if not result.startswith(("[", "{")):
        return result.count("\n") + 1 if "\n" in result else 1, False
    if len(result) > LONGEST_RESPELLED:
        return max(_times(_BETWEEN_OBJECTS, result), _times(_BETWEEN_STRINGS, result) // 8) + 1, True
    parsed = parse_json(result) if result.count(",") >= enough - 1 else None
    lists = [parsed, *(parsed.values() if isinstance(parsed, dict) else ())]
    return max((len(one) for one in lists if isinstance(one, list)), default=0), True
