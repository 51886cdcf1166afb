"""One session: each step is placed in its branch and run, and then judged, with no look ahead."""

from contextlib import suppress
from dataclasses import replace

from loopstop_detection.branches import Branch, Branches
from loopstop_detection.clocks import latest
from loopstop_detection.delegations import Delegations
from loopstop_detection.findings import Finding
from loopstop_detection.judging import Judge
from loopstop_detection.ordering import Gap
from loopstop_detection.packing import Packed
from loopstop_detection.policy import Policy
from loopstop_detection.recent import keep
from loopstop_detection.runs import Prompts
from loopstop_detection.step import ASIDES, CALLS, HANDOFF, MODEL, TOOL, Step, as_tool_name
from loopstop_detection.turns import Turns
from loopstop_detection.twins import Twins

_RUNS = 256
_SPEAKERS = 256
_PACKABLE = ("_branches", "_delegations", "_prompts", "_runs", "_speakers", "_turns", "_twins")


class Session:
    """Takes steps in order and without copies. Its memory is bounded however many there are."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.judge = Judge(policy)
        self.runs = self.gaps = self.tool_calls_without_content = self.cut_short = 0
        self.has_content = False
        # The run that started last.
        self.run = ""
        self._twins = Twins()
        self._branches = Branches()
        self._delegations = Delegations()
        self._turns = Turns()
        self._prompts = Prompts(policy.pacing.seconds)
        self._runs: dict[str, None] = {}
        self._speakers: dict[str, None] = {}
        self._end_ns = 0
        self._trace_id = ""
        self._packed: Packed | None = None

    def pack(self) -> None:
        """Take a quarter of the room until the next step. Its run, usage and tension can still be read."""
        if not self._packed:
            # Calls that wait for a price would take a fifth of what is left.
            self.judge.usage.spend.total()
            with suppress(RecursionError):
                self._packed = Packed([(self, _PACKABLE), (self.judge, Judge.PACKABLE)])

    def follow(self, policy: Policy) -> None:
        """Judge the steps to come by this policy."""
        if policy is not self.policy:
            self._unpack()
            self.judge.follow(policy)
            self.policy, self._prompts.pause_ns = policy, policy.pacing.seconds * 1e9

    def observe(self, step: Step | Gap) -> list[Finding]:
        """The findings that this step completes. A loop that goes on is found again, under the same id."""
        self._unpack()
        if isinstance(step, Gap):
            self.gaps += 1
            self.judge.forget_stalls()
            return []
        step = self._turns.handoff_before(step) or step
        if step.kind in ASIDES:
            return self._tool_step(step)
        if step.kind not in CALLS:
            return []
        if not step.stamp and (twin := self._twins.earlier_twin(step)):
            if not twin.has_usage:
                twin.has_usage = step.input_tokens is not None
                self.judge.add_tokens(step, self.run)
            return []
        findings = self._model_step(step) if step.kind is MODEL else self._tool_step(step)
        self._end_ns, self._trace_id = latest(self._end_ns, step.end_ns), step.trace_id
        return findings

    def has_room(self, proposed: Step) -> bool:
        """Whether the budgets allow a stamped call that has not run. To have a finding, `observe` it."""
        assert proposed.stamp
        self._unpack()
        branch = self._branches.of_tool(proposed)
        if branch.run != proposed.stamp.run:
            branch = Branch(proposed.trace_id, proposed.stamp.run, depth=proposed.stamp.depth)
        return self.judge.has_room(proposed, branch)

    def _unpack(self) -> None:
        if self._packed:
            self._packed.give_back([(self, _PACKABLE), (self.judge, Judge.PACKABLE)])
            self._packed = None

    def _tool_step(self, step: Step) -> list[Finding]:
        branch = self._branches.of_tool(step)
        run = branch.run or self.run or step.span_id
        if step.stamp:
            run = step.stamp.run
        elif not branch.attempt and self._resumes_elsewhere(step):
            run = step.span_id
        self._enter(branch, run)
        branch.note_tool(step)
        return self._judge(step, branch)

    def _model_step(self, step: Step) -> list[Finding]:
        branch = self._branches.of_model(step)
        keep(self._speakers, step.agent, None, _SPEAKERS)
        # Our own library makes a span for every call, and its sequence numbers show any that are missing.
        findings = [] if step.stamp else self._catch_up(step, branch)
        delegation = self._delegations.taken_up(step, branch)
        if delegation and not branch.run:
            branch.nested, branch.depth = True, delegation.depth
        self._enter(branch, self._run_of(step, branch, bool(delegation)), delegated=bool(delegation))
        if delegation:
            findings += self._judge(delegation, branch)
        branch.note_model(step)
        self._branches.note_streamed_calls(step, branch)
        self.cut_short += step.cut_short
        self._delegations.note_reply(step, branch)
        return findings + self._judge(step, branch)

    def _catch_up(self, step: Step, branch: Branch) -> list[Finding]:
        """Judge the calls that only this request tells of, and count afresh if others went unseen."""
        if branch.skips_a_reply(step):
            self.judge.forget(branch)
        findings = []
        for call in branch.calls_in_messages(step):
            self._enter(branch, branch.run or self.run or step.span_id)
            branch.note_tool(call)
            findings += self._judge(call, branch)
        if branch.awaited:
            self.judge.forget(branch)
        return findings

    def _run_of(self, step: Step, branch: Branch, delegated: bool) -> str:
        if step.stamp:
            return step.stamp.run
        # A summary in the middle of the work looks like a prompt, and must not reset the budgets.
        summarised = step.compacted and branch.asked
        if not branch.nested and not delegated and not summarised:
            if step.turn and step.turn.prompt:
                idle_ns, aside = step.start_ns - self._end_ns, bool(step.turn.answers)
                if self._prompts.starts_run(step.turn.prompt, idle_ns, aside):
                    return step.span_id
                return (aside and branch.run) or self.run or step.span_id
            # With no messages to go by, a new trace is the only sign of a new prompt.
            opens_trace = not branch.run and step.trace_id != self._trace_id
            if not step.turn and (opens_trace or self._resumes_elsewhere(step)):
                return step.span_id
        return branch.run or self.run or step.span_id

    def _resumes_elsewhere(self, step: Step) -> bool:
        """Whether this step is in another trace after a pause, as a scheduled run's first step is."""
        return step.trace_id != self._trace_id and step.start_ns - self._end_ns >= self._prompts.pause_ns

    def _enter(self, branch: Branch, run: str, delegated: bool = False) -> None:
        if run not in self._runs:
            self.runs += 1
            self.run = run
            # Processes that share only a session's id each name a run of their own for one piece of work.
            if not delegated:
                self.judge.forget_team()
        keep(self._runs, run, None, _RUNS)
        if branch.run != run:
            branch.run = run
            self.judge.forget(branch)

    def _judge(self, step: Step, branch: Branch) -> list[Finding]:
        if step.stamp:
            branch.depth = step.stamp.depth
        if step.kind is HANDOFF:
            step, branch.holder = self._with_giver(step, branch.holder), step.target
        if step.kind is TOOL:
            self.tool_calls_without_content += step.arguments is None or step.result is None
        self.has_content = self.has_content or step.says is not None or step.arguments is not None
        return self.judge.judge(step, branch)

    def _with_giver(self, handoff: Step, holder: str) -> Step:
        # Our library calls a nameless agent by its service, but an agent may really have that name.
        if not handoff.agent or (handoff.stamp and handoff.agent == handoff.service):
            # Where agents share one conversation and have no names, the last one handed to is speaking.
            has_a_name = handoff.agent and holder in self._speakers
            return handoff if has_a_name else replace(handoff, agent=holder or handoff.agent)
        if handoff.stamp:
            return handoff
        # "Billing Agent" is reached through transfer_to_billing_agent.
        return replace(handoff, agent=as_tool_name(handoff.agent), target=as_tool_name(handoff.target))
