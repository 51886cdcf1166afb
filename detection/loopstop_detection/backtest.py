"""What a policy would have done to a recorded session, beside what was done and what another would do."""

from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import BaseModel, Field

from loopstop_detection import replay
from loopstop_detection.findings import Action, Finding
from loopstop_detection.orders import Order
from loopstop_detection.policy import Policy
from loopstop_detection.postmortem.episodes import episodes
from loopstop_detection.postmortem.shapes import Cost
from loopstop_detection.postmortem.trail import Entry, Trail, cost_of
from loopstop_detection.report import each_once
from loopstop_detection.step import Kind, Step

Baseline = Literal["recorded", "current"]
Change = Literal["killed", "paused", "sooner", "later", "spared", "unknown"]

_ACROSS_SESSIONS = ("budget_user", "budget_service", "breaker")
_NEED_CONTENT = ("hint", "courtesies", "fan_out")


class Outcome(BaseModel):
    """The strongest stop that was called for in a session, and of those the first."""

    action: Action
    is_enforced: bool
    detector: str
    message: str
    step: int


class Sequel(BaseModel):
    """The recorded steps that a stop would have cut off, and what came of them."""

    cost: Cost
    new_results: int = Field(description="Tool calls that worked and brought something new.")
    answer: str | None = Field(description="The last words, if a run went on to end with a reply.")

    @property
    def is_suspect(self) -> bool:
        return bool(self.new_results) or self.answer is not None


class Comparison(BaseModel):
    session_id: str
    services: list[str]
    steps: int
    change: Change | None
    recorded: Outcome | None
    current: Outcome | None
    proposed: Outcome | None
    sequel: Sequel | None
    was_stopped: bool = Field(description="Whether an agent refused to go on, for whatever reason.")
    is_hashed: bool
    lacks_content: bool
    asked_to_be_observed: bool


class _Replay:
    def __init__(self, session_id: str, steps: list[Step], policy: Policy) -> None:
        self.trail = Trail(policy, min(step.start_ns for step in steps), pause=lambda: None)
        self.report = replay.report(session_id, steps, policy, self.trail)
        self.outcome = _strongest(_outcome(one, step, one.stops) for one, step in self.trail.findings)

    def cut_off(self) -> list[Entry]:
        """A kill ends its own runs, and a pause holds the whole session."""
        ends: dict[str | None, int] = {}
        for finding, number in self.trail.findings:
            if finding.stops and self.outcome and finding.action is self.outcome.action:
                for run in (finding.action is Action.KILL and finding.runs) or [None]:
                    ends.setdefault(run, number)
        return [
            entry
            for entry in self.trail.entries
            if any(entry.number > ends[run] for run in (entry.run, None) if run in ends)
        ]


def compare(
    session_id: str,
    steps: Iterable[Step],
    live_findings: Iterable[Finding],
    orders: Sequence[Order],
    *,
    current: Policy,
    proposed: Policy,
    against: Baseline,
) -> Comparison:
    steps = replay.distinct(steps)
    new = _Replay(session_id, steps, proposed)
    old = new if current.hash == proposed.hash else _Replay(session_id, steps, current)
    at_the_time = each_once([*new.report.live_findings, *live_findings])
    recorded = _recorded(steps, at_the_time, orders, new.trail.entries)
    is_hashed = any(step.seal and step.seal.hashed for step in steps)
    change = _change(recorded if against == "recorded" else old.outcome, new.outcome)
    if against == "recorded" and recorded:
        is_remade = any(one.detector == recorded.detector for one, _ in old.trail.findings)
        is_unreadable = not is_remade and any(step.seal for step in steps)
        blind = (*_ACROSS_SESSIONS, *(_NEED_CONTENT if is_unreadable else ()))
        if change in (None, "spared", "later") and recorded.detector.startswith(blind):
            change = "unknown" if change or not _enforced(new.outcome) else None
        # Spans that were late make a live finding differ from its replay, and that is no policy's doing.
        elif change in ("sooner", "later") and _change(old.outcome, new.outcome) is None:
            made_under = {one.policy for one in at_the_time if one.detector == recorded.detector}
            change = None if made_under & {current.hash, proposed.hash} else change
    sequel = None
    if change in ("killed", "paused", "sooner"):
        is_cut_anyway = against == "current" and old.outcome and old.outcome.action is Action.KILL
        anyway = {entry.number for entry in old.cut_off()} if is_cut_anyway and change != "paused" else ()
        sequel = _sequel([entry for entry in new.cut_off() if entry.number not in anyway], new.trail)
    tools = [entry.step for entry in new.trail.entries if entry.step.kind is Kind.TOOL]
    return Comparison(
        session_id=session_id,
        services=new.report.services,
        steps=len(new.trail.entries),
        change=change,
        recorded=recorded,
        current=old.outcome,
        proposed=new.outcome,
        sequel=sequel,
        was_stopped=bool(new.report.stops),
        is_hashed=is_hashed,
        lacks_content=not is_hashed and any(one.arguments is None or one.result is None for one in tools),
        asked_to_be_observed=any(step.stamp and step.stamp.observing for step in steps),
    )


def _recorded(
    steps: list[Step], findings: list[Finding], orders: Sequence[Order], entries: list[Entry]
) -> Outcome | None:
    """A finding's mode is no proof that it was enforced: an exemption or the agent may have overruled it."""
    stops = [step.stop for step in steps if step.stop]
    acted_on = {order.finding for order in orders} | {stop.finding for stop in stops}
    # An agent pauses itself at once. Orders stay behind when spans move to another server.
    acted_on |= {
        step.finding.id
        for step in steps
        if step.finding
        and step.finding.pause
        and step.finding.stops
        and step.stamp
        and not step.stamp.observing
    }
    reasons = {stop.reason for stop in stops}
    # A process numbers only its own steps, so these go by their spans. One span may tell of several steps.
    numbers: dict[str, list[int]] = {}
    for entry in entries:
        numbers.setdefault(entry.step.span_id, []).append(entry.number)
    outcomes = []
    for one in findings:
        shown = [
            mark.number if mark.number in own else own[0]
            for mark in one.steps
            if (own := numbers.get(mark.span_id))
        ]
        step = max(shown, default=min(one.after_llm_calls + one.after_tool_calls, len(entries)))
        outcomes.append(_outcome(one, step, one.id in acted_on or one.message in reasons))
    obeyed = {stop.order for stop in stops}
    outcomes += [
        Outcome(
            action=Action.KILL, is_enforced=True, detector=one.detector, message=one.reason, step=len(entries)
        )
        for one in orders
        if one.detector and not one.finding and one.id in obeyed
    ]
    return _strongest(outcomes)


def _outcome(finding: Finding, step: int, is_enforced: bool) -> Outcome:
    return Outcome(
        action=finding.action,
        is_enforced=is_enforced,
        detector=finding.detector,
        message=finding.message,
        step=step,
    )


def _strongest(outcomes: Iterable[Outcome]) -> Outcome | None:
    stops = (one for one in outcomes if one.action is not Action.WARN)
    return min(
        stops, key=lambda one: (not one.is_enforced, one.action is Action.PAUSE, one.step), default=None
    )


def _enforced(outcome: Outcome | None) -> Outcome | None:
    return outcome if outcome and outcome.is_enforced else None


def _change(before: Outcome | None, after: Outcome | None) -> Change | None:
    before, after = _enforced(before), _enforced(after)
    if after is None:
        return "spared" if before else None
    if before is None or before.action is not after.action:
        return "killed" if after.action is Action.KILL else "paused"
    return None if before.step == after.step else "sooner" if after.step < before.step else "later"


def _sequel(cut_off: list[Entry], trail: Trail) -> Sequel:
    # In some loops each lap looks new.
    wasted = {entry.number for episode in episodes(trail, []) for entry in episode.wasted}
    fresh = [
        one for one in cut_off if one.is_new_to_team and not one.view.failed and one.number not in wasted
    ]
    last_of_run = {entry.run: entry for entry in trail.entries if entry.step.kind is not Kind.HANDOFF}
    answers = [
        "(hashed)" if entry.step.seal and entry.step.seal.hashed else entry.view.gave
        for entry in fresh
        if entry is last_of_run.get(entry.run) and entry.step.kind is Kind.MODEL and not entry.view.asks_for
    ]
    return Sequel(
        cost=cost_of(entry.view for entry in cut_off),
        new_results=sum(entry.step.kind is Kind.TOOL for entry in fresh),
        answer=next(filter(None, reversed(answers)), None),
    )
