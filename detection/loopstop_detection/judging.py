"""Showing each placed step to the detectors, and turning what they say into findings."""

from collections.abc import Sequence
from typing import Protocol

from loopstop_detection.accounts import Accounts
from loopstop_detection.branches import MAX_BRANCHES, Branch
from loopstop_detection.detectors.base import Detection, Detector, Judged, Scope
from loopstop_detection.detectors.budgets import Budgets
from loopstop_detection.findings import Action, Finding, Mark
from loopstop_detection.lineup import lineup
from loopstop_detection.policy import Policy
from loopstop_detection.progress import NEW, UNDECIDED, BranchProgress, Standing, TeamProgress
from loopstop_detection.recent import keep
from loopstop_detection.rules import Rules
from loopstop_detection.step import ASIDES, DELEGATION, TOOL, Kind, Step
from loopstop_detection.tension import tension
from loopstop_detection.text import digest
from loopstop_detection.usage import Streaks, Usage, count_step, count_tokens


class Witness(Protocol):
    """Is shown all that the engine makes of a session, which the engine itself has no room to keep."""

    def saw(self, judged: Judged, branch: Branch, findings: Sequence[Finding]) -> None: ...

    def saw_tokens(self, step: Step) -> None:
        """A second span of a recent model call has brought its usage."""


class _BranchWatch:
    __slots__ = ("detectors", "progress", "streaks")

    def __init__(self, policy: Policy) -> None:
        self.progress = BranchProgress()
        self.streaks = Streaks()
        self.detectors = _detectors(policy, "branch")


class _TeamWatch:
    __slots__ = ("detectors", "progress")

    def __init__(self, policy: Policy) -> None:
        self.progress = TeamProgress()
        self.detectors = _detectors(policy, "team")


class Judge:
    # All that only the next step needs.
    PACKABLE = ("_accounts", "_branches", "_session_detectors", "_team")

    def __init__(self, policy: Policy) -> None:
        self.usage = Usage(policy.prices)
        # What the tension comes from, as of the last call.
        self._strain = (0, 0, 0.0)
        # How many steps were new to the whole team.
        self.news = 0
        self.witness: Witness | None = None
        self._policy = policy
        self._first_run = ""
        self._accounts = Accounts(policy)
        self._shown = lineup(policy.detectors_in_use).shown
        self._branches: dict[Branch, _BranchWatch] = {}
        self._session_detectors = _detectors(policy, "session")
        self.forget_team()

    @property
    def tension(self) -> float:
        return tension(*self._strain)

    def follow(self, policy: Policy) -> None:
        """Budgets keep their counts. Stalls start afresh: the new rules might have spared those steps."""
        self._policy, self.usage.spend.prices = policy, policy.prices
        self._accounts.follow(policy)
        self._shown = lineup(policy.detectors_in_use).shown
        self._session_detectors = _detectors(policy, "session", self._session_detectors)
        for watch in list(self._branches.values()):
            watch.progress = BranchProgress()
            watch.detectors = _detectors(policy, "branch", watch.detectors)
        self.forget_team()

    def forget_team(self) -> None:
        self._team: _TeamWatch | None = None

    def forget(self, branch: Branch) -> None:
        self._branches.pop(branch, None)

    def forget_stalls(self) -> None:
        """After a gap. Budgets are kept: missing steps can only make them too low."""
        self._branches.clear()
        self.forget_team()

    def add_tokens(self, step: Step, run: str) -> None:
        count_tokens(step, self._charged_for(step, run))
        if self.witness:
            self.witness.saw_tokens(step)

    def judge(self, step: Step, branch: Branch) -> list[Finding]:
        watch = self._branches.get(branch) or _BranchWatch(self._policy)
        keep(self._branches, branch, watch, MAX_BRANCHES)
        team = self._team = self._team or _TeamWatch(self._policy)
        self._first_run = self._first_run or branch.run
        is_aside = step.kind in ASIDES
        judged = (
            self._assess_aside(step, branch, watch) if is_aside else self._assess(step, branch, watch, team)
        )
        self.news += judged.in_team.novelty is NEW
        novelty = judged.in_branch.novelty
        findings = []
        stall_named = False
        detectors = watch.detectors + team.detectors + self._session_detectors
        for place in self._shown[step.kind][novelty is not NEW and novelty is not UNDECIDED]:
            detector = detectors[place]
            detection = detector.observe(judged)
            if detection is None or (action := detector.action(judged.rules)) == "off":
                continue
            if detector.names_a_stall and stall_named:
                continue
            # A warning leaves the count running, for a detector with a stronger action to reach.
            stall_named |= detector.names_a_stall and action != "warn"
            detection.name = detection.name or detector.name
            standing = judged.in_team if detector.watches == "team" else judged.in_branch
            detection.last_progress = detection.last_progress or standing.last_progress
            findings.append(self.finding(detection, Action(action), branch.run, judged.rules))
        if stall_named or (is_aside and step.kind is Kind.PROGRESS and novelty is NEW):
            watch.progress.start_over(judged.in_branch.clock_ns)
            for some in (watch.detectors, team.detectors):
                some[:] = [type(one)(self._policy) if one.names_a_stall else one for one in some]
        if self.witness:
            self.witness.saw(judged, branch, findings)
        return findings

    def has_room(self, step: Step, branch: Branch) -> bool:
        """Whether a proposed call is within its budgets. Asking counts nothing."""
        watch = self._branches.get(branch) or _BranchWatch(self._policy)
        return Budgets(self._policy).observe(self._assess_aside(step, branch, watch)) is None

    def finding(self, detection: Detection, action: Action, run: str, rules: Rules) -> Finding:
        runs = () if detection.whole_session else tuple(dict.fromkeys((run, *detection.other_runs)))
        return Finding(
            id=f"{digest(run if runs else self._first_run, detection.name):016x}",
            detector=detection.name,
            action=action,
            after_llm_calls=self.usage.steps,
            after_tool_calls=self.usage.tool_calls,
            message=detection.message,
            steps=tuple(sorted(set(detection.steps), key=lambda mark: mark.number)),
            last_progress=detection.last_progress,
            runs=runs,
            mode=rules.mode,
            policy=self._policy.hash,
            pause=rules.pause if action is Action.PAUSE else None,
        )

    def mark(self, step: Step) -> Mark:
        """The mark of the step that was counted last. A delegation shares that of the step which shows it."""
        counted = self.usage.steps + self.usage.tool_calls + self.usage.handoffs
        return Mark(counted + (step.kind is DELEGATION), step.span_id)

    def _assess(self, step: Step, branch: Branch, watch: _BranchWatch, team: _TeamWatch) -> Judged:
        rules = self._policy.rules(step.service, step.agent, step.tool)
        _, run_usage, _ = charged = self._charged_for(step, branch.run)
        count_step(step, charged)
        if step.kind is TOOL:
            watch.streaks.add(step, branch.attempt)
        mark = self.mark(step)
        in_branch = watch.progress.judge(step, mark, branch.attempt, rules)
        in_team = team.progress.judge(step, mark, rules, in_branch)
        judged = self._judged(step, mark, branch, watch, rules, in_branch, in_team, run_usage)
        self._strain = (judged.stall.attempts.counted, watch.streaks.outcomes.bit_count(), judged.budget_used)
        return judged

    def _assess_aside(self, step: Step, branch: Branch, watch: _BranchWatch) -> Judged:
        rules, mark = self._policy.rules(step.service, step.agent, step.tool), self.mark(step)
        standing = watch.progress.pass_by(step, mark, rules)
        run_usage = self._accounts.of(branch.run, step.agent, step.tool)
        return self._judged(step, mark, branch, watch, rules, standing, standing, run_usage)

    def _judged(
        self,
        step: Step,
        mark: Mark,
        branch: Branch,
        watch: _BranchWatch,
        rules: Rules,
        in_branch: Standing,
        in_team: Standing,
        run_usage: Usage,
    ) -> Judged:
        used = run_usage.share_of(rules.budgets.run)
        if self._policy.has_session_budgets:
            used = max(used, self.usage.share_of(rules.budgets.session))
        return Judged(
            step,
            mark,
            branch.run,
            branch.attempt,
            not branch.awaited,
            branch.depth,
            rules,
            in_branch,
            in_team,
            watch.progress.stall,
            watch.streaks,
            run_usage,
            self.usage,
            self._accounts,
            used,
        )

    def _charged_for(self, step: Step, run: str) -> tuple[Usage, ...]:
        accounts = self._accounts
        return self.usage, accounts.of(run, step.agent, step.tool), accounts.share(run, step.agent, step.tool)


def _detectors(policy: Policy, scope: Scope, earlier: Sequence[Detector] = ()) -> list[Detector]:
    kinds = lineup(policy.detectors_in_use).watching[scope]
    if not earlier:
        return [kind(policy) for kind in kinds]
    kept = {type(one): one for one in earlier if not one.names_a_stall}
    for one in kept.values():
        one.policy = policy
    return [kept.get(kind) or kind(policy) for kind in kinds]
