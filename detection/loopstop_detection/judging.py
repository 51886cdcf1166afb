"""Showing each placed step to the detectors, and turning what they say into findings."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Protocol

from loopstop_detection.accounts import Accounts
from loopstop_detection.branches import MAX_BRANCHES, Branch
from loopstop_detection.detectors import DETECTORS
from loopstop_detection.detectors.base import Detection, Detector, Judged, Scope
from loopstop_detection.detectors.budgets import Budgets
from loopstop_detection.findings import Action, Finding, Mark
from loopstop_detection.policy import Policy
from loopstop_detection.progress import BranchProgress, Novelty, Standing, TeamProgress
from loopstop_detection.recent import Recent
from loopstop_detection.rules import Rules
from loopstop_detection.step import ASIDES, Kind, Step
from loopstop_detection.tension import tension
from loopstop_detection.text import digest
from loopstop_detection.usage import Streaks, Usage


class Witness(Protocol):
    """Is shown all that the engine makes of a session, which the engine itself has no room to keep."""

    def saw(self, judged: Judged, branch: Branch, findings: Sequence[Finding]) -> None: ...

    def saw_tokens(self, step: Step) -> None:
        """A second span of a recent model call has brought its usage."""


class _BranchWatch:
    def __init__(self, policy: Policy) -> None:
        self.progress = BranchProgress()
        self.streaks = Streaks()
        self.detectors = _detectors(policy, "branch")


class Judge:
    def __init__(self, policy: Policy) -> None:
        self.usage = Usage(policy.prices)
        self.tension = 0.0
        # How many steps were new to the whole team.
        self.news = 0
        self.witness: Witness | None = None
        self._policy = policy
        self._first_run = ""
        self._accounts = Accounts(policy)
        self._branches: Recent[Branch, _BranchWatch] = Recent(MAX_BRANCHES)
        self._session_detectors = _detectors(policy, "session")
        self.forget_team()

    def follow(self, policy: Policy) -> None:
        """Budgets keep their counts. Stalls start afresh: the new rules might have spared those steps."""
        self._policy, self.usage.spend.prices = policy, policy.prices
        self._accounts.follow(policy)
        self._session_detectors = _detectors(policy, "session", self._session_detectors)
        for watch in list(self._branches.values()):
            watch.progress = BranchProgress()
            watch.detectors = _detectors(policy, "branch", watch.detectors)
        self.forget_team()

    def forget_team(self) -> None:
        self._team = TeamProgress()
        self._team_detectors = _detectors(self._policy, "team")

    def forget(self, branch: Branch) -> None:
        self._branches.pop(branch, None)

    def forget_stalls(self) -> None:
        """After a gap. Budgets are kept: missing steps can only make them too low."""
        self._branches.clear()
        self.forget_team()

    def add_tokens(self, step: Step, run: str) -> None:
        for usage in self._charged_for(step, run):
            usage.add_tokens(step)
        if self.witness:
            self.witness.saw_tokens(step)

    def judge(self, step: Step, branch: Branch) -> list[Finding]:
        watch = self._branches[branch] = self._branches.get(branch) or _BranchWatch(self._policy)
        self._first_run = self._first_run or branch.run
        judged = (self._assess_aside if step.kind in ASIDES else self._assess)(step, branch, watch)
        self.news += judged.in_team.novelty is Novelty.NEW
        findings = []
        stall_named = False
        for detectors in (watch.detectors, self._team_detectors, self._session_detectors):
            for detector in detectors:
                detection = detector.observe(judged) if step.kind in detector.sees else None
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
        if stall_named or (step.kind is Kind.PROGRESS and judged.in_branch.novelty is Novelty.NEW):
            watch.progress.start_over(judged.in_branch.clock_ns)
            for detectors in (watch.detectors, self._team_detectors):
                detectors[:] = [type(one)(self._policy) if one.names_a_stall else one for one in detectors]
        if self.witness:
            self.witness.saw(judged, branch, findings)
        return findings

    def has_room(self, step: Step, branch: Branch) -> bool:
        """Whether a proposed call is within its budgets. Asking counts nothing."""
        watch = self._branches.get(branch) or _BranchWatch(self._policy)
        budgets, judged = Budgets(self._policy), self._assess_aside(step, branch, watch)
        return budgets.observe(judged) is None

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
        return Mark(counted + (step.kind is Kind.DELEGATION), step.span_id)

    def _assess(self, step: Step, branch: Branch, watch: _BranchWatch) -> Judged:
        rules = self._policy.rules(step.service, step.agent, step.tool)
        _, run_usage, _ = charged = self._charged_for(step, branch.run)
        for usage in charged:
            usage.add(step)
        if step.kind is Kind.TOOL:
            watch.streaks.add(step, branch.attempt)
        mark = self.mark(step)
        in_branch = watch.progress.judge(step, mark, branch.attempt, rules)
        stall = watch.progress.stall
        budgets = (*run_usage.against(rules.budgets.run), *self.usage.against(rules.budgets.session))
        used = max((amount / limit if limit else 1 for _, amount, limit in budgets), default=0)
        self.tension = tension(stall.attempts.counted, watch.streaks.outcomes.bit_count(), used)
        return self._judged(
            step, branch, watch, rules, in_branch, self._team.judge(step, mark, rules, in_branch)
        )

    def _assess_aside(self, step: Step, branch: Branch, watch: _BranchWatch) -> Judged:
        rules = self._policy.rules(step.service, step.agent, step.tool)
        standing = watch.progress.pass_by(step, self.mark(step), rules)
        return self._judged(step, branch, watch, rules, standing, standing)

    def _judged(
        self,
        step: Step,
        branch: Branch,
        watch: _BranchWatch,
        rules: Rules,
        in_branch: Standing,
        in_team: Standing,
    ) -> Judged:
        return Judged(
            step=step,
            mark=self.mark(step),
            run=branch.run,
            attempt=branch.attempt,
            last_of_attempt=not branch.awaited,
            depth=branch.depth,
            rules=rules,
            in_branch=in_branch,
            in_team=in_team,
            stall=watch.progress.stall,
            streaks=watch.streaks,
            run_usage=self._accounts.of(branch.run, step.agent, step.tool),
            session_usage=self.usage,
            usage_of=partial(self._accounts.of, branch.run, step.agent),
            tension=self.tension,
        )

    def _charged_for(self, step: Step, run: str) -> tuple[Usage, ...]:
        key = (run, step.agent, step.tool)
        return self.usage, self._accounts.of(*key), self._accounts.share(*key)


def _detectors(policy: Policy, scope: Scope, earlier: Iterable[Detector] = ()) -> list[Detector]:
    kept = {type(one): one for one in earlier if not one.names_a_stall}
    for one in kept.values():
        one.policy = policy
    kinds = (kind for kind in DETECTORS if kind.watches == scope and kind.is_used_by(policy))
    return [kept.get(kind) or kind(policy) for kind in kinds]
