"""What a run or a session has used, to hold against its budgets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from loopstop_detection.clocks import is_leap
from loopstop_detection.prices import Charge, Spend
from loopstop_detection.rules import Price, SessionBudgets
from loopstop_detection.step import HANDOFF, MODEL, TOOL, Step

_CHARACTERS_PER_TOKEN = 4


class Usage:
    __slots__ = (
        "end_ns",
        "estimated_tokens",
        "handoffs",
        "input_tokens",
        "output_tokens",
        "spend",
        "start_ns",
        "steps",
        "tool_calls",
    )

    def __init__(self, prices: Mapping[str, Price]) -> None:
        self.steps = self.estimated_tokens = self.tool_calls = self.handoffs = self.start_ns = self.end_ns = 0
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.spend = Spend(prices)

    @property
    def tokens(self) -> int:
        return (self.input_tokens or 0) + (self.output_tokens or 0) + self.estimated_tokens

    def add(self, step: Step) -> None:
        count_step(step, (self,))

    def add_tokens(self, step: Step) -> None:
        count_tokens(step, (self,))

    def absorb(self, other: "Usage") -> None:
        self.steps += other.steps
        self.tool_calls += other.tool_calls
        self.handoffs += other.handoffs
        self.estimated_tokens += other.estimated_tokens
        if self.end_ns and other.end_ns and not is_leap(self.end_ns, other.end_ns):
            self.start_ns, self.end_ns = min(self.start_ns, other.start_ns), max(self.end_ns, other.end_ns)
        elif not self.end_ns or other.end_ns - other.start_ns > self.end_ns - self.start_ns:
            self.start_ns, self.end_ns = other.start_ns, other.end_ns
        if other.input_tokens is not None:
            self.input_tokens = (self.input_tokens or 0) + other.input_tokens
        if other.output_tokens is not None:
            self.output_tokens = (self.output_tokens or 0) + other.output_tokens
        self.spend.absorb(other.spend)

    def against(self, budgets: SessionBudgets) -> Iterator[tuple[str, float, float]]:
        """For each budget that is set: its name, how much is used, and its limit."""
        if budgets.steps is not None:
            yield "steps", self.steps, budgets.steps
        if budgets.tool_calls is not None:
            yield "tool_calls", self.tool_calls, budgets.tool_calls
        if budgets.seconds is not None:
            yield "seconds", (self.end_ns - self.start_ns) / 1e9, budgets.seconds
        if budgets.tokens is not None:
            yield "tokens", self.tokens, budgets.tokens
        if budgets.dollars is not None:
            yield "dollars", self.spend.against(budgets.dollars), budgets.dollars

    def share_of(self, budgets: SessionBudgets) -> float:
        """How much is gone of the budget that is nearest its end, by the same measures as `against`."""
        shares = [0.0]
        if (steps := budgets.steps) is not None:
            shares.append(self.steps / steps if steps else 1)
        if (tool_calls := budgets.tool_calls) is not None:
            shares.append(self.tool_calls / tool_calls if tool_calls else 1)
        if seconds := budgets.seconds:
            shares.append((self.end_ns - self.start_ns) / 1e9 / seconds)
        if (tokens := budgets.tokens) is not None:
            shares.append(self.tokens / tokens if tokens else 1)
        if dollars := budgets.dollars:
            shares.append(self.spend.against(dollars) / dollars)
        return max(shares)


def count_step(step: Step, accounts: Sequence[Usage]) -> None:
    kind = step.kind
    for usage in accounts:
        if kind is MODEL:
            usage.steps += 1
        elif kind is TOOL:
            usage.tool_calls += 1
        elif kind is HANDOFF:
            usage.handoffs += 1
        if not usage.end_ns or is_leap(usage.end_ns, step.end_ns):
            usage.start_ns, usage.end_ns = step.start_ns - (usage.end_ns - usage.start_ns), step.end_ns
        elif step.end_ns > usage.end_ns:
            usage.end_ns = step.end_ns
    if kind is MODEL:
        count_tokens(step, accounts)


def count_tokens(step: Step, accounts: Sequence[Usage]) -> None:
    sent, said, estimated = step.input_tokens or 0, step.output_tokens or 0, 0
    if step.stamp and step.input_tokens is None and (characters := step.characters):
        # A stream reports no usage unless its caller asks, and must not slip past its budgets for that.
        sent, said = (size // _CHARACTERS_PER_TOKEN for size in characters)
        estimated = sent + said
    charge = Charge.of(step, sent, said) if sent or said else None
    for usage in accounts:
        if step.input_tokens is not None:
            usage.input_tokens = (usage.input_tokens or 0) + step.input_tokens
        if step.output_tokens is not None:
            usage.output_tokens = (usage.output_tokens or 0) + step.output_tokens
        usage.estimated_tokens += estimated
        if charge:
            usage.spend.add(charge)


@dataclass(slots=True)
class Streaks:
    """One branch's latest tool calls. Those that one reply asked for are one use and one try."""

    tool: str = ""
    uses: int = 0
    failures: int = 0
    # One bit for each of the last ten tool calls, set if it failed.
    outcomes: int = 0
    _attempt: str = ""

    def add(self, step: Step, attempt: str) -> None:
        another = not attempt or attempt != self._attempt
        self.uses = self.uses + another if step.tool == self.tool else 1
        failed = step.failed
        self.failures = self.failures + another if failed else 0
        self.outcomes = (self.outcomes << 1 | failed) & 0x3FF
        self.tool, self._attempt = step.tool, attempt
