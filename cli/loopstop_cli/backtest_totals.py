"""A backtest's sums, and what they cannot be trusted for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, get_args

from loopstop_cli.terminal import plural
from loopstop_detection.backtest import Change, Comparison
from loopstop_detection.findings import Action
from loopstop_detection.policy import Policy
from loopstop_detection.postmortem.shapes import Cost

SIDES = ("recorded", "current", "proposed")
FATES = ("kill", "pause", "observed", "untouched")

_NOTHING = Cost(steps=0, seconds=0, tokens=None, dollars=None, is_estimate=False, is_partial=False)


@dataclass
class Totals:
    sessions: int = 0
    changes: Counter[str] = field(default_factory=Counter)
    fates: Counter[tuple[str, str]] = field(default_factory=Counter)
    # By kills alone: what a pause saves is up to whoever approves it.
    saved: Cost = field(default_factory=_NOTHING.model_copy)
    suspect: int = 0
    progressed: int = 0
    hashed: int = 0
    without_content: int = 0
    asked_to_be_observed: int = 0

    def add(self, one: Comparison) -> None:
        self.sessions += 1
        self.changes.update([one.change] if one.change else [])
        for side, outcome in zip(SIDES, (one.recorded, one.current, one.proposed), strict=True):
            fate = "untouched" if not outcome else outcome.action.value if outcome.is_enforced else "observed"
            self.fates[side, fate] += 1
        self.hashed += one.is_hashed
        self.without_content += one.lacks_content
        if one.sequel and one.proposed:
            self.asked_to_be_observed += one.asked_to_be_observed
            if one.proposed.action is Action.KILL:
                self.suspect += one.sequel.is_suspect
                self.progressed += bool(one.sequel.new_results)
                self.saved = _sum(self.saved, one.sequel.cost)

    def as_json(self) -> dict[str, Any]:
        return {
            "sessions": self.sessions,
            "changes": {change: self.changes[change] for change in get_args(Change)},
            **{side: {fate: self.fates[side, fate] for fate in FATES} for side in SIDES},
            "saved": self.saved.model_dump(),
            "suspect": self.suspect,
            "progressed": self.progressed,
        }


def _sum(one: Cost, other: Cost) -> Cost:
    if not one.steps or not other.steps:
        return one if one.steps else other
    tokens = [cost.tokens for cost in (one, other) if cost.tokens is not None]
    dollars = [cost.dollars for cost in (one, other) if cost.dollars is not None]
    return Cost(
        steps=one.steps + other.steps,
        seconds=round(one.seconds + other.seconds, 3),
        tokens=sum(tokens) if tokens else None,
        dollars=round(sum(dollars), 6) if dollars else None,
        is_estimate=one.is_estimate or other.is_estimate,
        is_partial=one.is_partial or other.is_partial or 1 in (len(tokens), len(dollars)),
    )


def notes(totals: Totals, proposed: Policy, current: Policy) -> Iterator[str]:
    overrides = [*proposed.services.values(), *proposed.agents.values(), *proposed.tools.values()]
    observed = plural(totals.fates["proposed", "observed"], "session")
    if proposed.mode == "observe":
        enforces = any(one.mode == "enforce" and "mode" in one.model_fields_set for one in overrides)
        yield (
            f"This policy's mode is observe, so it kills nobody{' outside its overrides' * enforces}. "
            f'With mode = "enforce" it would stop {observed}{" more" * enforces}.'
        )
    elif totals.fates["proposed", "observed"]:
        yield f"In {observed} it finds cause to stop, but an override's mode is observe."
    if totals.asked_to_be_observed:
        yield (
            f"In {totals.asked_to_be_observed:,} of those it would stop, the agent was set to observe, "
            "as by `loopstop run --observe`. No policy of the server stops it until that is taken off."
        )
    if totals.changes["spared"] or totals.changes["later"]:
        yield "A stopped run has no spans past its stop. Had it gone on, it might have been stopped later."
    if _spans_sessions(proposed) or _spans_sessions(current):
        yield "Budgets per user or service are not replayed: each session is judged by itself."
    if totals.hashed:
        yield (
            f"Content is hashed in {plural(totals.hashed, 'session')}: "
            "hints, courtesies and fan-out cannot be replayed there."
        )
    if totals.without_content:
        yield (
            f"Tool calls lack arguments or results in {plural(totals.without_content, 'session')}: "
            "for those calls, only budgets and structure were replayed."
        )
    if totals.sessions:
        yield "Breakers, exemptions, rate limits and guards are not replayed."


def _spans_sessions(policy: Policy) -> bool:
    tables = (
        table
        for one in (policy, *policy.services.values())
        for table in (one.budgets.user, one.budgets.service)
    )
    return any(limit is not None for table in tables for _, limit in table)
