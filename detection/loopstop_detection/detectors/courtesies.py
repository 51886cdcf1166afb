"""Agents that cannot stop being polite."""

from loopstop_detection.detectors.base import Detection, Detector, Judged, listed
from loopstop_detection.findings import Mark
from loopstop_detection.novelty.arguments import fields, strings
from loopstop_detection.novelty.words import folded, words
from loopstop_detection.pacing import show
from loopstop_detection.phrases import COURTESIES, found_in
from loopstop_detection.policy import Policy
from loopstop_detection.progress import NEW
from loopstop_detection.recent import keep
from loopstop_detection.seals import MASK
from loopstop_detection.step import DELEGATION, HANDOFF, MODEL, TOOL, Kind

_LONGEST = 160
_OTHER_WORDS = 4
_AGENTS = 8
_RUNS = 32


class Courtesies(Detector):
    """Catches agents that hand each other thanks and goodbyes, in whatever words, and do nothing else.

    Spares a polite message that also says something, short moves in a game or a negotiation, and thanks
    with work in between.
    """

    name = "courtesies"
    watches = "team"
    names_a_stall = True

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._count = 0
        self._steps: list[Mark] = []
        self._agents: dict[str, None] = {}
        self._runs: dict[str, None] = {}
        self._last_work: Mark | None = None
        self._reply: str | None = ""
        self._last_giver: tuple[str, Kind] | None = None

    def observe(self, judged: Judged) -> Detection | None:
        step = judged.step
        if step.kind is MODEL:
            self._reply = (says := step.says) and says[: _LONGEST + 1]
            return None
        if step.kind is TOOL:
            if judged.in_team.novelty is NEW:
                self._note_work(judged.mark)
            return None
        # One hop can show twice: as the giver's hand-off, and as the taker's prompt.
        twice = step.kind is DELEGATION and self._last_giver == (step.actor, HANDOFF)
        self._last_giver = (step.actor, step.kind)
        if twice:
            return None
        if not self._is_only_polite(judged):
            self._note_work(judged.mark)
            return None
        self._count += 1
        show(self._steps, judged.mark)
        keep(self._agents, step.actor, None, _AGENTS)
        keep(self._runs, judged.run, None, _RUNS)
        if self._count < judged.rules.detectors.courtesies.times or len(self._agents) < 2:
            return None
        message = f"{listed(sorted(self._agents))} exchanged {self._count} courtesies and did nothing else"
        return Detection(message, self._steps, last_progress=self._last_work, other_runs=tuple(self._runs))

    def _is_only_polite(self, judged: Judged) -> bool:
        step = judged.step
        if step.arguments is None or len(step.arguments) > 2 * _LONGEST or judged.rules.exempt:
            return False
        named = fields(step.arguments)
        said = list(strings(named))
        if len(said) < len(named):
            return False
        if step.kind is HANDOFF and self._reply:
            said.append(self._reply)
        text = folded(" ".join(dict.fromkeys(said)))
        if len(text) > _LONGEST or "?" in text or MASK in text or any(map(str.isdigit, text)):
            return False
        phrases = found_in(text, COURTESIES)
        for phrase in phrases:
            text = text.replace(folded(phrase), " ")
        return bool(phrases) and len(words(text)) <= _OTHER_WORDS

    def _note_work(self, mark: Mark) -> None:
        self._count, self._last_work = 0, mark
        self._steps.clear()
        self._agents.clear()
        self._runs.clear()
