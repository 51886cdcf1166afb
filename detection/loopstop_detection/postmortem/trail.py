"""A record of each step as the engine judged it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from loopstop_detection.branches import Branch
from loopstop_detection.detectors.base import Judged
from loopstop_detection.findings import Finding
from loopstop_detection.policy import Policy
from loopstop_detection.postmortem.shapes import LONGEST_TEXT, Cost, StepView
from loopstop_detection.progress import Novelty
from loopstop_detection.step import CALLS, Kind, Step
from loopstop_detection.text import encodable
from loopstop_detection.usage import Usage

# How far back a second instrumentor's span may be from the one that it copies.
_TWIN_DISTANCE = 32


@dataclass(slots=True, eq=False)
class Entry:
    step: Step
    view: StepView
    branch: Branch
    run: str
    signature: int | None
    is_new_to_team: bool
    # The agent whose task this request took up.
    given_by: str = ""

    @property
    def number(self) -> int:
        return self.view.number

    @property
    def is_nameless(self) -> bool:
        """Whether it goes by its service's name."""
        return self.step.agent in ("", self.step.service)


class Trail:
    """A `Witness` of the engine."""

    def __init__(self, policy: Policy, start_ns: int, pause: Callable[[], None] = lambda: None) -> None:
        self._pause = pause
        self.entries: list[Entry] = []
        # Each time that a finding was made, with the number of the step that completed it.
        self.findings: list[tuple[Finding, int]] = []
        self._policy = policy
        self._start_ns = start_ns
        self._delegation: Judged | None = None

    def saw(self, judged: Judged, branch: Branch, findings: Sequence[Finding]) -> None:
        self._pause()
        step = judged.step
        self.findings += [(finding, judged.mark.number) for finding in findings]
        if step.kind is Kind.DELEGATION:
            self._delegation = judged
        if step.kind not in CALLS:
            return
        is_new = judged.in_team.novelty is Novelty.NEW
        entry = Entry(step, self._view(judged), branch, judged.run, judged.in_branch.signature, is_new)
        if self._delegation:
            entry.given_by = encodable(self._delegation.step.actor)
            entry.is_new_to_team |= self._delegation.in_team.novelty is Novelty.NEW
            self._delegation = None
        self.entries.append(entry)
        if step.kind is Kind.MODEL:
            self._charge(entry.view, step)

    def saw_tokens(self, step: Step) -> None:
        for entry in reversed(self.entries[-_TWIN_DISTANCE:]):
            if entry.step.kind is Kind.MODEL and entry.view.tokens is None:
                self._charge(entry.view, step)
                return

    def _charge(self, view: StepView, step: Step) -> None:
        usage = Usage(self._policy.prices)
        usage.add_tokens(step)
        if usage.input_tokens is not None or usage.output_tokens is not None or usage.estimated_tokens:
            dollars = usage.spend.total()
            view.tokens, view.is_estimate = usage.tokens, bool(usage.estimated_tokens)
            view.dollars = None if usage.spend.unpriced else dollars

    def _view(self, judged: Judged) -> StepView:
        step, is_model = judged.step, judged.step.kind is Kind.MODEL
        prompt = step.turn.prompt if step.turn else None
        return StepView.model_validate({
            "number": judged.mark.number,
            "kind": step.kind.value,
            "span_id": step.span_id,
            "agent": encodable(step.actor),
            "name": encodable(step.model if is_model else step.target or step.tool),
            "at_seconds": (step.start_ns - self._start_ns) / 1e9,
            "seconds": (step.end_ns - step.start_ns) / 1e9,
            "novelty": judged.in_branch.novelty.name.lower(),
            "failed": step.error if is_model else step.failed,
            "given": clipped(prompt if is_model else step.arguments),
            "gave": clipped(step.says if is_model else step.result),
            "asks_for": [encodable(call.name) for call in step.reply.calls] if step.reply else [],
        })  # fmt: skip


def clipped(text: str | None) -> str | None:
    """Its end is kept too: that is where errors and hints tend to be."""
    if text is not None and len(text) > LONGEST_TEXT:
        half = LONGEST_TEXT // 2 - 20
        text = f"{text[:half]} [… {len(text) - 2 * half:,} characters …] {text[-half:]}"
    return text and encodable(text)


def cost_of(steps: Iterable[StepView]) -> Cost:
    steps = sorted(steps, key=lambda step: step.at_seconds)
    calls = [step for step in steps if step.kind == "model"]
    tokens = [step.tokens for step in calls if step.tokens is not None]
    dollars = [step.dollars for step in calls if step.dollars is not None]
    seconds = reached = 0.0
    for step in steps:
        end = step.at_seconds + step.seconds
        seconds, reached = seconds + max(0, end - max(reached, step.at_seconds)), max(reached, end)
    # A request that failed has no usage, and is taken to have cost nothing.
    answered = sum(not step.failed or step.tokens is not None for step in calls)
    return Cost(
        steps=len(steps),
        seconds=round(seconds, 3),
        tokens=sum(tokens) if tokens else None,
        dollars=round(sum(dollars), 6) if dollars else None,
        is_estimate=any(step.is_estimate for step in calls),
        is_partial=0 < len(tokens) < answered or 0 < len(dollars) < len(tokens),
    )
