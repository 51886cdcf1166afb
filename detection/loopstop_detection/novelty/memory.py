"""What one branch has asked and been told, and whether the next call adds to it."""

from collections import deque
from dataclasses import dataclass

from loopstop_detection.novelty import arguments, results
from loopstop_detection.recent import Recent
from loopstop_detection.step import Step
from loopstop_detection.text import digest

_CALLS = 8
_ANSWERS = 512
_SOURCE_CHARACTERS = 4096
# A result this long is an answer. A shorter one may be the same "done" for each piece of new work.
_LONG_RESULT = 200


@dataclass(slots=True)
class _Call:
    tool: str
    fields: arguments.Fields
    gist: int


class Memory:
    def __init__(self) -> None:
        self._calls: deque[_Call] = deque(maxlen=_CALLS)
        self._answers: Recent[int, None] = Recent(_ANSWERS)
        self._prompt = ""
        # The latest answers. A value that stands in one of them, or in the prompt, was not made up.
        self._told: deque[str] = deque(maxlen=2)

    def note_prompt(self, prompt: str) -> None:
        self._prompt = self._prompt or prompt[:_SOURCE_CHARACTERS]

    def signature(self, step: Step) -> tuple[int, int]:
        """Digests of the call with its result, and of its result alone, each without noise."""
        assert step.arguments is not None
        assert step.result is not None
        gist = results.gist(step.result)
        asked = arguments.without_nonces(step.arguments, self._sources())
        return digest("tool", step.tool, asked, step.state, str(gist)), gist

    def is_rewording(self, step: Step, gist: int) -> bool:
        """Whether this call only looks different from an earlier one, and got nothing new. Remembers it."""
        assert step.arguments is not None
        assert step.result is not None
        if len(step.arguments) > arguments.LONGEST_QUERY:
            return False
        call = _Call(step.tool, arguments.fields(step.arguments), gist)
        blank = results.is_blank(step.result)
        old = self._heard_before(call, step.result)
        reworded = old and self._asks_the_same(call, step.failed, blank, len(step.result) >= _LONG_RESULT)
        self._calls.append(call)
        if not old and not step.failed and not blank:
            self._told.append(step.result[:_SOURCE_CHARACTERS])
        return reworded

    def _heard_before(self, call: _Call, result: str) -> bool:
        # "Nothing found for X" is the same answer for every X.
        unechoed = result
        for value in arguments.strings(call.fields) if len(result) <= _SOURCE_CHARACTERS else ():
            unechoed = unechoed.replace(value, "") if len(value) > 3 else unechoed
        whole, passages = (
            call.gist if unechoed == result else results.gist(unechoed),
            results.passages(unechoed),
        )
        heard = whole in self._answers or bool(passages and all(one in self._answers for one in passages))
        for one in (*passages, whole):
            self._answers[one] = None
        return heard

    def _asks_the_same(self, call: _Call, failed: bool, blank: bool, long: bool) -> bool:
        fruitless = failed or blank
        for earlier in reversed(self._calls):
            changed = arguments.changed_keys(call.fields, earlier.fields)
            if earlier.tool != call.tool:
                if fruitless and call.fields and not changed and earlier.gist == call.gist:
                    return True
                continue
            real = [key for key in changed if not arguments.is_narration(key) or len(call.fields) == 1]
            if changed and not real and (fruitless or long):
                return True
            if len(real) != 1:
                continue
            new, old = call.fields.get(real[0]), earlier.fields.get(real[0])
            if long and earlier.gist == call.gist and arguments.is_knob(real[0], new, old):
                return True
            if not isinstance(new, str) or not isinstance(old, str):
                continue
            asks = arguments.is_prose(new) and (blank or arguments.is_query(real[0]))
            if not asks and not failed:
                continue
            change = arguments.Change(new, old)
            if change.swaps_target(self._sources()):
                return False
            # Where the same documents keep coming back, a paraphrase need not look like one.
            if change.is_rewording() or (asks and long and not fruitless and change.shared):
                return True
        return False

    def _sources(self) -> tuple[str, ...]:
        return (self._prompt, *self._told)
