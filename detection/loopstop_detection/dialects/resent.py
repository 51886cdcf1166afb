"""Each model span resends the history so far. Reading only its new end keeps a step's cost level."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from loopstop_detection.dialects.attributes import records
from loopstop_detection.messages import NO_MESSAGES, Digested, Message, Turn
from loopstop_detection.text import digest

_CONVERSATIONS = 2048
_SHORTEST = 1024

# By the digest of a history's JSON, less its closing bracket. It saves time and changes no answer, so all
# threads share it.
_read_before: OrderedDict[int, Digested] = OrderedDict()


def read_turn(history: object, read: Callable[[Mapping[str, Any]], Message]) -> Turn | None:
    """The turn in a list of messages, which came either structured or as JSON text."""
    if not isinstance(history, str) or len(history) < _SHORTEST or not history.endswith("}]"):
        return _turn(history, read, NO_MESSAGES)
    turn = _continued(history, read) or _turn(history, read, NO_MESSAGES)
    if turn:
        _read_before[digest(history[:-1])] = turn.digested()
        if len(_read_before) > _CONVERSATIONS:
            _read_before.popitem(last=False)
    return turn


def _continued(history: str, read: Callable[[Mapping[str, Any]], Message]) -> Turn | None:
    comma, colon = (", ", ": ") if history.startswith('[{"role": ') else (",", ":")
    at = history.rfind(f'{comma}{{"role"{colon}"assistant"')
    if at < 0 or (before := _read_before.pop(digest(history[:at]), None)) is None:
        return None
    turn = _turn(f"[{history[at + len(comma) :]}", read, before)
    return turn if turn and turn.last_reply else None


def _turn(history: object, read: Callable[[Mapping[str, Any]], Message], before: Digested) -> Turn | None:
    sent = records(history)
    return Turn.of([read(record) for record in sent], before) if sent else None
