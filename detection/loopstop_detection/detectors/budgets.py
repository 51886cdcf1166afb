"""The backstop, for work in which every step looks new."""

from collections import Counter
from collections.abc import Collection, Iterator

from loopstop_detection.clocks import is_leap
from loopstop_detection.detectors.base import Detection, Detector, Judged, listed
from loopstop_detection.policy import Policy
from loopstop_detection.recent import keep
from loopstop_detection.rules import Response, Rules
from loopstop_detection.step import Kind, handoff_target
from loopstop_detection.usage import Usage

_UNITS = {"steps": "model calls", "tool_calls": "tool calls", "seconds": "seconds", "tokens": "tokens"}
_TOLD = 64

# A budget's name, the sentence about it, and whether it is the whole session's.
_Passed = tuple[str, str, bool]


class Budgets(Detector):
    """Catches a run or a session that is about to go past a limit, or goes on after it has.

    Spares one that uses all of a budget and then answers: stopping it would save nothing.
    """

    name = "budget"
    watches = "session"
    sees = Detector.sees | {Kind.UNRUN}

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        # The run, or "" for the session, that the last step took past a limit with its answer.
        self._spent: Collection[tuple[str, str]] = ()
        self._told: dict[tuple[str, str], None] = {}

    @classmethod
    def is_among(cls, in_use: frozenset[str]) -> bool:
        return True

    def action(self, rules: Rules) -> Response:
        return rules.budgets.action

    def observe(self, judged: Judged) -> Detection | None:
        if self._is_far_from_limits(judged):
            self._spent = ()
            return None
        passed = [*self._totals(judged), *self._tools_totals(judged), *self._streaks(judged)]
        if not passed:
            return None
        # Where nothing stops the run, the first budget to go must not hide those that follow.
        name, message, whole_session = next(
            (p for p in passed if (judged.run, p[0]) not in self._told), passed[0]
        )
        keep(self._told, (judged.run, name), None, _TOLD)
        return Detection(message, [judged.mark], f"budget_{name}", whole_session=whole_session)

    def _is_far_from_limits(self, judged: Judged) -> bool:
        """A quick answer for most steps: nothing is half used, and what comes next is less than a half."""
        step, streaks = judged.step, judged.streaks
        asked = len(step.reply.calls) if step.reply else 0
        lowest = self.policy.lowest_limits
        return (
            judged.budget_used <= 0.5
            and not step.guarded.proposed
            and 2 * (asked + 1) <= lowest.calls
            and streaks.uses < lowest.same_tool
            and streaks.failures <= lowest.retries
            and judged.depth <= lowest.depth
            and not (asked and self.policy.tools)
        )

    def _totals(self, judged: Judged) -> Iterator[_Passed]:
        budgets = judged.rules.budgets
        spent: set[tuple[str, str]] = set()
        spent_before, self._spent = self._spent, spent
        accounts = (("", judged.session_usage, budgets.session), (judged.run, judged.run_usage, budgets.run))
        for run, usage, limits in accounts:
            for name, used, limit in usage.against(limits):
                if used + _asked_for(judged, name, self.policy, usage) <= limit:
                    continue
                if name != "steps" and _is_answer(judged) and (run, name) not in spent_before:
                    spent.add((run, name))
                    continue
                amount = _dollars(limit) if name == "dollars" else f"{limit:,.10g} {_UNITS[name]}"
                owner = self.policy.ledger(judged.step.agent, judged.step.tool) or "the run"
                yield (
                    name,
                    f"{listed([owner]) if run else 'the session'} used up its budget of {amount}",
                    not run,
                )

    def _tools_totals(self, judged: Judged) -> Iterator[_Passed]:
        """The calls that a reply asks for, against the accounts of tools that have their own."""
        step = judged.step
        if not step.reply or not self.policy.tools:
            return
        own = Counter(call.name for call in step.reply.calls if self.policy.ledger("", call.name))
        for tool, asked in own.items():
            limit = self.policy.rules(step.service, step.agent, tool).budgets.run.tool_calls
            if (
                limit is not None
                and judged.accounts.of(judged.run, step.agent, tool).tool_calls + asked > limit
            ):
                yield "tool_calls", f"tool {listed([tool])} used up its budget of {limit:,} tool calls", False

    def _streaks(self, judged: Judged) -> Iterator[_Passed]:
        step, limits, streaks = judged.step, judged.rules.budgets.run, judged.streaks
        if limits.depth is not None and judged.depth > limits.depth:
            yield (
                "depth",
                f"delegation went {judged.depth} agents deep, past the budget of {limits.depth}",
                False,
            )
        retries = limits.retries if step.kind is Kind.TOOL and not judged.rules.polls else None
        if retries is not None and streaks.failures > retries:
            yield (
                "retries",
                f"{streaks.failures} tool calls in a row failed, which uses up {retries} retries",
                False,
            )
        again = bool(step.reply and step.reply.calls and step.reply.calls[0].name == streaks.tool)
        again |= bool(step.guarded.proposed) and step.tool == streaks.tool and not judged.attempt
        if again or step.kind is Kind.TOOL:
            rules = self.policy.rules(step.service, step.agent, streaks.tool)
            uses = None if rules.polls else rules.budgets.run.same_tool
            if uses is not None and streaks.uses + again > uses:
                yield (
                    "same_tool",
                    f"{listed([streaks.tool])} used up its budget of {uses:,} uses in a row",
                    False,
                )


def _asked_for(judged: Judged, name: str, policy: Policy, usage: Usage) -> float:
    """What is sure to come next, so that the call past a limit is refused and not just noticed."""
    step = judged.step
    if step.guarded.proposed:
        idle = (
            (step.end_ns - usage.end_ns) / 1e9
            if usage.end_ns and not is_leap(usage.end_ns, step.end_ns)
            else 0
        )
        return {"tool_calls": step.guarded.proposed, "seconds": idle}.get(name, 0)
    ledger = policy.ledger(step.agent, "")
    if name == "tool_calls" and step.reply:
        tools = [call.name for call in step.reply.calls if not handoff_target(call.name)]
        return sum(policy.ledger(step.agent, tool) == ledger for tool in tools)
    # A delegation is seen in the model call that follows it, and that call speaks for itself.
    return name == "steps" and step.kind in (Kind.TOOL, Kind.HANDOFF, Kind.UNRUN) and judged.last_of_attempt


def _dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.01 else f"${amount:f}".rstrip("0")


def _is_answer(judged: Judged) -> bool:
    return judged.step.kind is Kind.MODEL and not (judged.step.reply and judged.step.reply.calls)
