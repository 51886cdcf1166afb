"""Asking of each step whether it brought anything new, and keeping count of those that did not."""

from dataclasses import dataclass, field
from enum import Enum, auto

from loopstop_detection.findings import Mark
from loopstop_detection.messages import History
from loopstop_detection.novelty.memory import Memory
from loopstop_detection.novelty.results import gist
from loopstop_detection.pacing import Laps, WaitingClock
from loopstop_detection.recent import keep
from loopstop_detection.rules import Rules
from loopstop_detection.step import MODEL, TOOL, Step
from loopstop_detection.text import digest

_SIGNATURES = 1024
_TOOLS_NAMED = 5


class Novelty(Enum):
    # Also whatever could not be read: unknown content is never the same as anything.
    NEW = auto()
    # The same call to the same result, or the same reply.
    REPEATED = auto()
    # Other arguments in name only, and nothing new came back.
    REWORDED = auto()
    # A model call that asks for tools. They will tell.
    UNDECIDED = auto()


# Plain names are faster, as with `Kind`.
NEW, REPEATED, REWORDED, UNDECIDED = Novelty


@dataclass(slots=True)
class Stall:
    """A branch's steps since its last progress. Each attempt counts once, and paced ones not at all."""

    attempts: Laps
    # How many of the counted attempts were rewordings, and how many were several calls in one reply.
    reworded: int = 0
    batches: int = 0
    # The laps of the latest tool call, back to the last call that was another.
    running: Laps | None = None
    # By signature. The last step that made progress is the first lap of its own.
    laps: dict[int, Laps] = field(default_factory=dict)
    tools: dict[str, None] = field(default_factory=dict)


@dataclass(slots=True)
class Standing:
    """What a step did for its branch, or for its team."""

    novelty: Novelty
    signature: int | None
    clock_ns: int
    last_progress: Mark | None
    # Whether it added to the stall's count, which a paced or parallel step does not.
    counted: bool = False


class BranchProgress:
    def __init__(self) -> None:
        self.stall = Stall(Laps(0))
        self._memory = Memory()
        self._clock = WaitingClock()
        # When each was last seen: by the waiting clock, by the real one, and in which attempt.
        self._seen: dict[int, tuple[int, int, str]] = {}
        self._last_progress: Mark | None = None
        self._attempt = ""
        self._end_ns = 0
        self._is_batch = False
        self._history: History | None = None
        self._last_call: int | None = None
        self._question = 0

    def judge(self, step: Step, mark: Mark, attempt: str, rules: Rules) -> Standing:
        clock_ns = self._clock.after(step, rules)
        if step.kind is MODEL:
            self._is_batch = bool(step.reply and len(step.reply.calls) > 1)
        novelty, signature = (NEW, None) if rules.exempt else self._classify(step)
        standing = Standing(novelty, signature, clock_ns, self._last_progress)
        if novelty is NEW:
            self.stall, self._last_progress = Stall(Laps(clock_ns)), mark
        if signature is not None:
            self._count(step, mark, attempt, rules, standing)
        if novelty is not UNDECIDED:
            self._attempt, self._end_ns = attempt, step.end_ns
        return standing

    def pass_by(self, step: Step, mark: Mark, rules: Rules) -> Standing:
        """An aside is no attempt. It changes nothing, unless it reports real progress."""
        gained = (step.guarded.progress or 0) >= rules.detectors.low_progress.under
        novelty = NEW if gained else UNDECIDED
        standing = Standing(novelty, None, self._clock.after(step, rules), self._last_progress)
        if gained:
            self._last_progress = mark
        return standing

    def start_over(self, clock_ns: int) -> None:
        """After a finding, so that a loop which goes on is found again in the same shape."""
        self.stall = Stall(Laps(clock_ns))

    def _classify(self, step: Step) -> tuple[Novelty, int | None]:
        if step.kind is MODEL:
            return self._classify_reply(step)
        if step.kind is not TOOL:
            # The team's detectors judge a hand-off that was made before.
            signature = handoff_signature(step) or 0
            new = not signature or signature not in self._seen
            keep(self._seen, signature, (0, 0, ""), _SIGNATURES)
            return NEW if new else UNDECIDED, None
        if step.arguments is None or step.result is None:
            return NEW, None
        if step.seal and not step.seal.signature:
            return NEW, None
        step.signature = signature = (
            digest(step.seal.signature) if step.seal else self._memory.signature(step)
        )
        if signature in self._seen:
            return REPEATED, signature
        step.reworded = step.seal.reworded if step.seal else self._memory.is_rewording(step)
        return REWORDED if step.reworded else NEW, signature

    def _classify_reply(self, step: Step) -> tuple[Novelty, int | None]:
        turn, earlier = step.turn, self._history
        self._history = turn.history if turn else None
        prompt = (turn.prompt if turn else None) or ""
        self._memory.note_prompt(prompt)
        again = bool(step.stamp and step.stamp.again)
        question = self._question if again else digest(prompt) if prompt else 0
        self._question = question or self._question
        if (step.reply and step.reply.calls) or not (says := step.says):
            return UNDECIDED, None
        # The same answer to another question is news.
        signature = digest("said", str(question), says, step.state)
        if signature not in self._seen:
            return NEW, signature
        # One request sent many times is sampling. Only a conversation that moves on, or a graph
        # that comes round again, can repeat itself.
        moved_on = again or (turn and turn.last_reply and turn.history != earlier)
        return (REPEATED, signature) if moved_on else (UNDECIDED, None)

    def _count(self, step: Step, mark: Mark, attempt: str, rules: Rules, standing: Standing) -> None:
        assert standing.signature is not None
        stall, signature, clock_ns = self.stall, standing.signature, standing.clock_ns
        before = self._seen.get(signature)
        keep(self._seen, signature, (clock_ns, step.end_ns, attempt), _SIGNATURES)
        if before and signature in stall.laps and _together(step, attempt, before[2], before[1]):
            return
        put_off = standing.novelty is not NEW and (step.failed or step.not_yet)
        if step.kind is TOOL:
            if stall.running and signature == self._last_call:
                stall.running.add(mark, clock_ns, rules, put_off)
            else:
                stall.running, self._last_call = Laps(clock_ns, mark), signature
        # Backing off shows in one call's own laps, and not among the steps around them.
        patient = False
        if signature in stall.laps:
            patient = not stall.laps[signature].add(mark, clock_ns, rules, put_off)
        elif len(stall.laps) < _SIGNATURES:
            stall.laps[signature] = Laps(clock_ns, mark)
        if standing.novelty is NEW:
            return
        if step.tool and len(stall.tools) < _TOOLS_NAMED:
            stall.tools[step.tool] = None
        if not _together(step, attempt, self._attempt, self._end_ns):
            if before:
                paced = patient or clock_ns - before[0] >= rules.pacing.seconds * 1e9
                standing.counted = stall.attempts.count(mark, clock_ns, rules, paced)
            else:
                standing.counted = stall.attempts.add(mark, clock_ns, rules, put_off)
            stall.reworded += standing.counted and standing.novelty is REWORDED
            stall.batches += standing.counted and self._is_batch


class TeamProgress:
    """The same question across branches: a sub-agent that starts afresh finds nothing new to its team."""

    def __init__(self) -> None:
        self._clock = WaitingClock()
        self._seen: dict[int, None] = {}
        self._last_progress: Mark | None = None
        self._reply_unknown = False

    def judge(self, step: Step, mark: Mark, rules: Rules, in_branch: Standing) -> Standing:
        if step.kind is MODEL:
            says = step.says
            self._reply_unknown = says is None
            # Words around a tool call are no progress to a branch. Between agents, they may be the work.
            signature, unknown = digest("said", says) if says else None, False
        elif step.kind is TOOL:
            signature, unknown = in_branch.signature, in_branch.signature is None
        else:
            # A bare hand-off carries its message in the reply before it.
            signature = handoff_signature(step)
            unheard = self._reply_unknown and step.says is None
            unknown = signature is None or (step.arguments == "{}" and unheard)
        if unknown or rules.exempt:
            novelty = NEW
        elif signature is None:
            novelty = UNDECIDED
        else:
            old = signature in self._seen or in_branch.novelty is REWORDED
            novelty = REPEATED if old else NEW
            keep(self._seen, signature, None, _SIGNATURES)
        standing = Standing(novelty, signature, self._clock.after(step, rules), self._last_progress)
        if novelty is NEW:
            self._last_progress = mark
        return standing


def handoff_signature(step: Step) -> int | None:
    if step.arguments is None:
        return None
    # In a plain loop the result may be the other agent's answer. In a framework it is bookkeeping.
    answer = step.result if step.stamp and step.result else ""
    if answer and not step.seal:
        answer = str(gist(answer, step.failed))
    return digest(step.kind, step.actor, step.target, step.arguments, answer)


def _together(step: Step, attempt: str, other_attempt: str, other_end_ns: int) -> bool:
    """Whether a step was decided on with another, in one reply or before the other had ended."""
    return (bool(attempt) and attempt == other_attempt) or step.start_ns < other_end_ns
