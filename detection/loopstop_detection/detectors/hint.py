"""Tool output that tells the agent to go round again, and an agent that obeys."""

import re
from dataclasses import dataclass

from loopstop_detection.detectors.base import Detection, Detector, Judged, listed
from loopstop_detection.novelty.noise import without_noise
from loopstop_detection.novelty.results import is_acknowledgement
from loopstop_detection.novelty.words import folded, words
from loopstop_detection.pacing import Laps
from loopstop_detection.phrases import GO_ROUND_AGAIN, found_in, may_say_go_round_again
from loopstop_detection.policy import Policy
from loopstop_detection.progress import NEW
from loopstop_detection.seals import MASK
from loopstop_detection.step import TOOL
from loopstop_detection.text import digest

_LONGEST_RESULT = 8192
_WORDS = 4096
# Beside such a hint, a lap's number is no news.
_LAP_NUMBER = re.compile(
    r"(?:\b(?:step|round|pass|call|loop|cycle|lap|turn|level|depth|count|counter|etape|tour|passe|appel)|步骤|#)"
    r"\W{0,4}\d{1,6}\b|\(\d{1,6}\)"
)
# "500 of 6000", "40%", "migrated 500": the result tells of work done, and not only of what to ask next.
_SHOWS_WORK = re.compile(r"\d ?(?:%|(?:/|of|sur) ?\d)|[a-z]{3}ed \d")


@dataclass(slots=True)
class _Chain:
    laps: Laps
    attempt: str
    call: int
    asked: set[str]
    # The words of every hint so far, of the last one, and those of the last that were new.
    heard: set[str]
    last: set[str]
    news: set[str]


class Hint(Detector):
    """Catches a chain of results whose only news is a counter, or what to ask next.

    Spares the wording alone when the agent does not obey it, and paging whose results bring something else.
    """

    name = "hint"
    watches = "branch"
    names_a_stall = True

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._chain: _Chain | None = None

    def observe(self, judged: Judged) -> Detection | None:
        step = judged.step
        if step.seal and any(MASK in (text or "") for text in (step.arguments, step.result)):
            # What a mask hides may be the news. The agent, which saw it, judges these.
            self._chain = None
            return None
        readable = step.kind is TOOL and step.result and len(step.result) <= _LONGEST_RESULT
        text, phrases = "", []
        if readable and step.arguments is not None:
            own = judged.rules.detectors.hint.phrases
            if own or may_say_go_round_again(step.result or ""):
                text = folded(step.result or "")
                phrases = found_in(text, (*GO_ROUND_AGAIN, *own))
        if not phrases or _SHOWS_WORK.search(text):
            if judged.in_branch.novelty is NEW:
                self._chain = None
            return None

        asked = set(words(folded((step.arguments or "")[:_LONGEST_RESULT])))
        # What a result repeats from its own call is no news either.
        said = set(words(_LAP_NUMBER.sub("", without_noise(text, receipt=is_acknowledgement(text))))) - asked
        chain, call = self._chain, digest(step.tool, step.arguments or "")
        if chain is None or not _follows(chain, call, asked, said):
            laps = Laps(judged.in_branch.clock_ns, judged.mark)
            self._chain = _Chain(laps, judged.attempt, call, asked, said | asked, said, news=set())
            return None
        if not judged.attempt or judged.attempt != chain.attempt:
            chain.laps.add(judged.mark, judged.in_branch.clock_ns, judged.rules)
        chain.attempt, chain.call, chain.last, chain.news = judged.attempt, call, said, said - chain.heard
        chain.asked = asked
        chain.heard |= said | asked
        # What this result adds may be real. Only the next call can show that it was one more instruction.
        if chain.laps.counted - bool(chain.news) < judged.rules.detectors.hint.times:
            return None
        message = (
            f'{listed([step.tool])} told the agent to go round again ("{listed([max(phrases, key=len)])}"), '
            f"and ran {chain.laps.total} times with nothing else new"
        )
        return Detection(message, chain.laps.steps, last_progress=chain.laps.steps[0])


def _follows(chain: _Chain, call: int, asked: set[str], said: set[str]) -> bool:
    """Whether this call does as the last result said, and uses up all that was new in it."""
    if len(chain.heard) > _WORDS or not chain.news <= asked:
        return False
    if call == chain.call:
        # A list that shrinks is progress.
        return not said < chain.last
    return bool(chain.last & asked - chain.asked)
