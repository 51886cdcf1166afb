"""What one branch has asked and been told, and whether the next call adds to it."""

from dataclasses import dataclass

from loopstop_detection.novelty import arguments, results
from loopstop_detection.recent import keep
from loopstop_detection.step import Step
from loopstop_detection.text import digest

_CALLS = 8
_REMEMBERED = 512
_KEPT_CHARACTERS = 4096
# A result this long may be an answer. A shorter one may be the same "done" for each piece of new work.
_LONG_RESULT = 200


@dataclass(slots=True)
class _Call:
    tool: str
    fields: arguments.Fields
    outcome: int


@dataclass(slots=True)
class _Result:
    failed: bool
    blank: bool
    text: str
    documents: int = 0

    @property
    def answer(self) -> bool:
        """Long, and no acknowledgement: the call was made to get this."""
        return len(self.text) >= _LONG_RESULT and not results.is_acknowledgement(self.text)


class Memory:
    def __init__(self) -> None:
        # Most calls are never made again, and looking for noise is slow. So a long result waits here, and is
        # compared only when its call comes back.
        self._waiting: dict[int, tuple[int, str, bool]] = {}
        self._asked: dict[int, None] = {}
        self._signatures: dict[tuple[int, int], int] = {}
        self._calls: list[_Call] = []
        self._heard: dict[int, None] = {}
        self._prompt = ""
        # The latest answers. A value that stands in one of them, or in the prompt, was not made up.
        self._told: tuple[str, ...] = ()
        self._acts_on_requests = False

    def note_prompt(self, prompt: str) -> None:
        self._prompt = self._prompt or prompt[:_KEPT_CHARACTERS]

    def signature(self, step: Step) -> int:
        """The same for calls that differ only in nonces and whose results differ only in noise."""
        assert step.arguments is not None
        assert step.result is not None
        call = digest(
            "tool", step.tool, arguments.without_nonces(step.arguments, self._is_made_up), step.state
        )
        if len(step.result) < _LONG_RESULT:
            sends = arguments.sends_something(step.tool, step.arguments)
            return digest(str(call), str(results.gist(step.result, step.failed, sends)))
        exact = digest(str(call), step.result)
        if known := self._signatures.get((call, exact)):
            return known
        first_time = call not in self._asked
        keep(self._asked, call, None, _REMEMBERED)
        if first_time and len(step.result) <= _KEPT_CHARACTERS:
            keep(self._waiting, call, (exact, step.result, step.failed), _CALLS)
            return exact
        sends = arguments.sends_something(step.tool, step.arguments)
        if earlier := self._waiting.pop(call, None):
            keep(
                self._signatures, (call, results.gist(earlier[1], earlier[2], sends)), earlier[0], _REMEMBERED
            )
        key = (call, results.gist(step.result, step.failed, sends))
        signature = self._signatures.get(key, exact)
        keep(self._signatures, key, signature, _REMEMBERED)
        keep(self._signatures, (call, exact), signature, _REMEMBERED)
        return signature

    def is_rewording(self, step: Step) -> bool:
        """Whether this call only looks different from an earlier one, and got nothing new. Remembers it."""
        assert step.arguments is not None
        assert step.result is not None
        if len(step.arguments) > arguments.LONGEST_QUERY:
            return False
        text, failed = step.result, step.failed
        long = len(text) >= _LONG_RESULT
        result = _Result(failed, results.is_blank(text), text)
        call = _Call(step.tool, arguments.fields(step.arguments), _outcome(text, result))
        old = self._heard_before(call, text, result)
        reworded = old and self._asks_the_same(call, result)
        self._calls.append(call)
        del self._calls[:-_CALLS]
        if not old and not failed and not result.blank and (long or not results.is_acknowledgement(text)):
            self._told = (*self._told[-1:], text[:_KEPT_CHARACTERS])
        return reworded

    def _heard_before(self, call: _Call, text: str, result: _Result) -> bool:
        # "Nothing found for X" is the same answer for every X.
        unechoed = text
        for value in call.fields.values() if len(text) <= _KEPT_CHARACTERS else ():
            if isinstance(value, str) and len(value) > 3:
                unechoed = unechoed.replace(value, "")
        whole = call.outcome if unechoed == text else _outcome(unechoed, result)
        passages = results.passages(unechoed) if len(text) >= _LONG_RESULT else []
        if passages == [whole] or (passages and not result.answer):
            passages = []
        result.documents = len(passages)
        heard = whole in self._heard or bool(passages and all(map(self._heard.__contains__, passages)))
        for one in (*passages, whole):
            keep(self._heard, one, None, _REMEMBERED)
        return heard

    def _asks_the_same(self, call: _Call, result: _Result) -> bool:
        fruitless, is_answer = result.failed or result.blank, result.answer
        for earlier in reversed(self._calls):
            changed = arguments.changed_keys(call.fields, earlier.fields)
            same_outcome = earlier.outcome == call.outcome
            if earlier.tool != call.tool:
                if fruitless and same_outcome and call.fields and not changed:
                    return True
                continue
            real = [key for key in changed if not arguments.is_incidental(key, call.fields, self._sources())]
            if changed and not real and same_outcome and (fruitless or is_answer):
                return True
            if len(real) != 1:
                continue
            new, old = call.fields.get(real[0]), earlier.fields.get(real[0])
            if is_answer and same_outcome and arguments.is_knob(real[0], new, old, self._sources()):
                return True
            if isinstance(new, str) and isinstance(old, str):
                verdict = self._says_the_same(real[0], arguments.Change(new, old), result)
                if verdict is not None:
                    return verdict
        return False

    def _says_the_same(self, key: str, change: arguments.Change, result: _Result) -> bool | None:
        """None if this pair of texts does not tell."""
        is_query = change.is_prose and arguments.is_query(key)
        if result.answer and not result.failed and not result.blank and change.is_question:
            # Where the same documents keep coming back, one word in common marks a paraphrase.
            if change.fills_a_template() and change.swaps_target(self._sources()):
                return False
            return (change.shares_a_topic and (is_query or result.documents > 1)) or None
        if not (result.failed or is_query or (result.blank and change.is_prose)):
            return None
        return False if change.swaps_target(self._sources()) else change.is_rewording() or None

    def _is_made_up(self, request_id: str) -> bool:
        # Once one is known to come from a list, the rest of that list may be out of sight.
        self._acts_on_requests |= any(request_id in source for source in self._sources())
        return not self._acts_on_requests

    def _sources(self) -> tuple[str, ...]:
        return (self._prompt, *self._told)


def _outcome(text: str, result: _Result) -> int:
    # In what different calls find, a time or an id may be the very thing that was asked for.
    return results.gist(text, result.failed) if result.failed or result.blank else digest(text)
