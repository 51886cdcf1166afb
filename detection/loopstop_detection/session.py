"""One session, judged a step at a time with no look ahead."""

from dataclasses import dataclass

from loopstop_detection.branches import MAX_BRANCHES, Branch, Branches
from loopstop_detection.delegations import Delegations
from loopstop_detection.detectors import DETECTORS
from loopstop_detection.detectors.base import Detection
from loopstop_detection.findings import Action, Finding
from loopstop_detection.ordering import Gap
from loopstop_detection.policy import Policy
from loopstop_detection.progress import Progress, signature
from loopstop_detection.recent import Recent
from loopstop_detection.runs import Prompts
from loopstop_detection.step import CALLS, Kind, Step
from loopstop_detection.text import digest
from loopstop_detection.twins import Twins

_RUNS = 256


@dataclass(slots=True)
class Counts:
    llm_calls: int = 0
    tool_calls: int = 0
    handoffs: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    runs: int = 0
    gaps: int = 0
    tool_calls_without_content: int = 0

    def add(self, step: Step) -> None:
        self.llm_calls += step.kind is Kind.MODEL
        self.handoffs += step.kind is Kind.HANDOFF
        if step.kind is Kind.TOOL:
            self.tool_calls += 1
            self.tool_calls_without_content += step.arguments is None or step.result is None
        self.add_usage(step)

    def add_usage(self, step: Step) -> None:
        if step.input_tokens is not None:
            self.input_tokens = (self.input_tokens or 0) + step.input_tokens
        if step.output_tokens is not None:
            self.output_tokens = (self.output_tokens or 0) + step.output_tokens


class _Watch:
    """The detectors of one branch or of the whole session, with the memory that they share."""

    def __init__(self, policy: Policy, watches: str) -> None:
        self.progress = Progress(narration_counts=watches == "session")
        self.detectors = [
            detector(policy)
            for detector in DETECTORS
            if detector.watches == watches and getattr(policy.detectors, detector.name).action != "off"
        ]


class Session:
    """Takes steps in order and without copies. Its memory is bounded however many there are."""

    def __init__(self, policy: Policy) -> None:
        self.counts = Counts()
        # The run that started last.
        self.run = ""
        self._policy = policy
        self._twins = Twins()
        self._branches = Branches()
        self._delegations = Delegations()
        self._prompts = Prompts(policy.pacing.seconds)
        self._runs: Recent[str, None] = Recent(_RUNS)
        self._end_ns = 0
        self._watches: Recent[Branch, _Watch] = Recent(MAX_BRANCHES)
        self._session_watch = _Watch(policy, "session")

    def observe(self, step: Step | Gap) -> list[Finding]:
        """The findings that this step completes. A loop that goes on is found again, under the same id."""
        if isinstance(step, Gap):
            self.counts.gaps += 1
            self._watches.clear()
            self._session_watch = _Watch(self._policy, "session")
            return []
        if step.kind not in CALLS:
            return []
        if twin := self._twins.earlier_twin(step):
            if not twin.has_usage:
                twin.has_usage = step.input_tokens is not None
                self.counts.add_usage(step)
            return []
        findings = self._model_step(step) if step.kind is Kind.MODEL else self._tool_step(step)
        self._end_ns = max(self._end_ns, step.end_ns)
        return findings

    def _tool_step(self, step: Step) -> list[Finding]:
        branch = self._branches.of_tool(step)
        self._enter(branch, step.stamp.run if step.stamp else branch.run or self.run or step.span_id)
        branch.note_tool(step)
        return self._judge(step, branch)

    def _model_step(self, step: Step) -> list[Finding]:
        branch = self._branches.of_model(step)
        # Our own library makes a span for every call, and its sequence numbers show any that are missing.
        findings = [] if step.stamp else self._catch_up(step, branch)
        delegation = self._delegations.taken_up(step, branch)
        if delegation and not branch.run:
            branch.nested = True
        self._enter(branch, self._run_of(step, branch, bool(delegation)), delegated=bool(delegation))
        if delegation:
            findings += self._judge(delegation, branch)
        branch.note_model(step)
        self._delegations.note_reply(step, branch)
        return findings + self._judge(step, branch)

    def _catch_up(self, step: Step, branch: Branch) -> list[Finding]:
        """Judge the calls that only this request tells of, and count afresh if others went unseen."""
        if branch.skips_a_reply(step):
            self._watches.pop(branch, None)
        findings = []
        for call in branch.calls_in_messages(step):
            self._enter(branch, branch.run or self.run or step.span_id)
            branch.note_tool(call)
            findings += self._judge(call, branch)
        if branch.awaited:
            self._watches.pop(branch, None)
        return findings

    def _run_of(self, step: Step, branch: Branch, delegated: bool) -> str:
        if step.stamp:
            return step.stamp.run
        if not branch.nested and not delegated:
            if step.turn and step.turn.prompt:
                idle_ns, aside = step.start_ns - self._end_ns, bool(step.turn.answers)
                if self._prompts.starts_run(step.turn.prompt, idle_ns, aside):
                    return step.span_id
                return (aside and branch.run) or self.run or step.span_id
            if not step.turn and not branch.run:
                return step.span_id
        return branch.run or self.run or step.span_id

    def _enter(self, branch: Branch, run: str, delegated: bool = False) -> None:
        if run not in self._runs:
            self.counts.runs += 1
            self.run = run
            # Processes that share only a session's id each name a run of their own for one piece of work.
            if not delegated:
                self._session_watch = _Watch(self._policy, "session")
        self._runs[run] = None
        if branch.run != run:
            branch.run = run
            self._watches.pop(branch, None)

    def _judge(self, step: Step, branch: Branch) -> list[Finding]:
        self.counts.add(step)
        branch_watch = self._watches[branch] = self._watches.get(branch) or _Watch(self._policy, "branch")
        signed = signature(step)
        findings = []
        for watch in (branch_watch, self._session_watch):
            judged = watch.progress.judge(step, branch.run, branch.attempt, signed)
            for detector in watch.detectors:
                if detection := detector.observe(judged):
                    findings.append(self._finding(detector.name, detection, branch.run))
        return findings

    def _finding(self, detector: str, detection: Detection, run: str) -> Finding:
        return Finding(
            id=f"{digest(run, detector):016x}",
            detector=detector,
            action=Action(getattr(self._policy.detectors, detector).action),
            after_llm_calls=self.counts.llm_calls,
            after_tool_calls=self.counts.tool_calls,
            message=detection.message,
            runs=tuple(dict.fromkeys((run, *detection.other_runs))),
            steps=detection.steps,
            policy=self._policy.hash,
        )
