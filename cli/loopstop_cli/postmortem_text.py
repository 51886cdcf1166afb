"""A post-mortem for the terminal."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import typer

from loopstop_cli.terminal import plural
from loopstop_detection.postmortem import wording
from loopstop_detection.postmortem.laps import Piece, later_laps
from loopstop_detection.postmortem.shapes import Bar, Loop, PostMortem, StepView, Stretch
from loopstop_detection.postmortem.timeline import gist
from loopstop_detection.report import Report
from loopstop_detection.text import printable

COLOURS = {"ok": "green", "warn": "yellow", "pause": "magenta", "kill": "red"}

_WIDTH = 100
_BLOCKS = " ▁▂▃▄▅▆▇█"
_COLUMNS = 80
_LOOPS = 3
_LAPS = 3
_STEPS_OF_A_LAP = 6
_LEAD = 36
_EDGES = 8
# Of the timeline, so many rows are shown on each side of a loop.
_AROUND = 4


def describe(post_mortem: PostMortem) -> Iterator[str]:
    """A session with no finding gets its first lines only."""
    report = post_mortem.report
    yield from _heading(report)
    if post_mortem.loops:
        yield ""
        yield from (typer.style(line, bold=True) for line in _wrapped(post_mortem.summary, 2))
        if (avoidable := post_mortem.loops[0].avoidable) and avoidable.tokens:
            yield from _wrapped(f"Of that, after it was found: {wording.spent(avoidable)}.", 2)
        yield from _section("Timeline", _timeline(post_mortem))
        yield from _chart(post_mortem)
        yield from _section("Agents and tools", _graph(post_mortem))
        for place, loop in enumerate(post_mortem.loops[:_LOOPS]):
            yield from _section("Also", _wrapped(loop.summary) if place else iter(()))
            yield from _cause_and_remedy(loop)
        if (others := len(post_mortem.loops) - _LOOPS) > 0:
            yield from ("", f"  … and {plural(others, 'more finding')}, which --format html shows")
        yield ""
    yield from _record(report)


def in_brief(report: Report) -> Iterator[str]:
    yield from _heading(report)
    yield from _record(report)


def _heading(report: Report) -> Iterator[str]:
    services = f" ({printable(', '.join(report.services), 100)})" if report.services else ""
    verdict = typer.style(report.verdict, fg=COLOURS[report.verdict], bold=True)
    yield f"Session {printable(report.session_id, 200)}{services}: {verdict}"
    counts = [plural(report.llm_calls, "model call"), plural(report.tool_calls, "tool call")]
    if report.handoffs:
        counts.append(plural(report.handoffs, "hand-off"))
    if report.input_tokens is not None:
        out = "" if report.output_tokens is None else f" and {report.output_tokens:,} out"
        counts.append(f"{report.input_tokens:,} tokens in{out}")
    if report.dollars is not None:
        counts.append(wording.money(report.dollars))
    yield f"  {', '.join(counts)}, tension {report.tension:.2f}"


def _record(report: Report) -> Iterator[str]:
    for finding in report.findings:
        when = plural(finding.after_llm_calls, "model call")
        when += f" and {plural(finding.after_tool_calls, 'tool call')}"
        yield f"  {finding.action} ({finding.detector}), after {when}: {printable(finding.message)}"
    for reason, times in Counter(stop.reason for stop in report.stops).items():
        yield f"  stopped{f' {times} times' if times > 1 else ''}: {printable(reason, 300)}"
    did = report.interventions
    for number, noun, what in (
        (did.phrases_removed, "phrase", "removed from tool output"),
        (did.warnings, "warning", "handed to the model"),
        (did.calls_delayed, "tool call", "delayed by a rate limit"),
        (did.calls_refused, "tool call", "refused by a rate limit"),
    ):
        if number:
            yield f"  {plural(number, noun)} {what}"
    for note in report.notes:
        yield f"  note: {note}"


def _timeline(post_mortem: PostMortem) -> Iterator[str]:
    rows = post_mortem.timeline
    found = {loop.found_at for loop in post_mortem.loops[:_LOOPS]}
    centres = [place for place, row in enumerate(rows) if not found.isdisjoint(row.numbers)]
    names_agents = len({step.agent for step in post_mortem.steps}) > 1
    skipped = 0
    for place, row in enumerate(rows):
        if all(abs(place - centre) > _AROUND for centre in centres):
            skipped += len(row.numbers)
            continue
        yield from [f"… {plural(skipped, 'step')}"] if skipped else []
        skipped = 0
        if row.kind != "fold" and row.loop is None:
            yield _cut(_step_line(post_mortem.steps[row.numbers[0] - 1], names_agents), 4)
        elif row.loop is None:
            yield _cut(f"{row.label}  {', '.join(row.names)}  {row.gist}", 4)
        else:
            yield typer.style(f"{row.label}  {printable(', '.join(row.names), 60)}  (the loop)", fg="red")
            yield from (f"  {line}" for line in _laps(row, post_mortem, names_agents))
    yield from [f"… {plural(skipped, 'step')}"] if skipped else []


def _step_line(step: StepView, names_agents: bool) -> str:
    what = f"hands over to {step.name}" if step.kind == "handoff" else step.name or "model"
    return f"step {step.number:,}  {f'{step.agent}: ' * names_agents}{what}  {gist(step)}"


def _cut(line: str, indent: int) -> str:
    # Escaped first, since that makes it longer.
    return printable(printable(line), _WIDTH - indent)


def _laps(row: Stretch, post_mortem: PostMortem, names_agents: bool) -> Iterator[str]:
    steps = [post_mortem.steps[number - 1] for number in row.numbers]
    first_lap = steps[: row.period]
    yield from (_cut(_step_line(step, names_agents), 6) for step in first_lap[:_STEPS_OF_A_LAP])
    if (rest := len(first_lap) - _STEPS_OF_A_LAP) > 0:
        yield f"… {plural(rest, 'step')}"
    shown = list(islice(later_laps(steps, row.period), _LAPS + 1)) if row.period else []
    for laps in shown[:_LAPS]:
        name = f"lap {laps.first:,}" if laps.first == laps.last else f"laps {laps.first:,} to {laps.last:,}"
        if not laps.changes:
            yield f"{name}: the same as the lap before, to the letter"
        for change in laps.changes[:2]:
            yield _cut(f"{name}, {change.name}: {_marked(change.pieces)}", 6)
    yield from ["… and more laps, which --format html shows"] if len(shown) > _LAPS else []


def _marked(pieces: list[Piece]) -> str:
    (lead, is_new), *rest = pieces
    # The line is cut at its end, and the first change has to be on it.
    if not is_new and len(lead) > _LEAD:
        pieces = [(f"…{lead[-_LEAD:]}", False), *rest]
    return "".join(f"«{text}»" if is_new else text for text, is_new in pieces)


def _chart(post_mortem: PostMortem) -> Iterator[str]:
    bars = post_mortem.bars
    size = math.ceil(len(bars) / _COLUMNS)
    groups = [bars[start : start + size] for start in range(0, len(bars), size)]
    steps = groups[0][-1].last
    heading = f"Tokens and cost per {'step' if steps == 1 else plural(steps, 'step')}"
    return _section(heading, _columns(groups, post_mortem.loops[0]))


def _columns(groups: list[list[Bar]], loop: Loop) -> Iterator[str]:
    tokens = [float(sum(bar.tokens for bar in group)) for group in groups]
    dollars = [sum(bar.dollars for bar in group) for group in groups]
    for amounts, highest in ((tokens, f"{max(tokens):,.0f} tokens"), (dollars, wording.money(max(dollars)))):
        if top := max(amounts):
            blocks = (_BLOCKS[math.ceil(8 * amount / top)] for amount in amounts)
            yield f"{''.join(blocks)}  up to {highest}"
    if any(tokens):
        end = ("found", loop.found_at) if loop.stopped_at is None else ("stopped", loop.stopped_at)
        for name, step in [*([("onset", loop.onset)] if loop.waste else []), end]:
            column = sum(group[-1].last < step for group in groups)
            yield f"{' ' * column}^ {name}, step {step:,}"


def _graph(post_mortem: PostMortem) -> Iterator[str]:
    arrows = {"call": "calls", "handoff": "hands over to", "then": "is followed by"}
    for edge in post_mortem.edges[:_EDGES]:
        line = (
            f"{printable(edge.source, 40)} {arrows[edge.kind]} {printable(edge.target, 40)}, {edge.times:,}×"
        )
        yield (
            typer.style(f"{line}  ({edge.times_in_loop:,} in the cycle)", fg="red")
            if edge.times_in_loop
            else line
        )


def _cause_and_remedy(loop: Loop) -> Iterator[str]:
    if trigger := loop.trigger:
        heading = f"What set it off: {printable(trigger.tool, 60)}, at step {trigger.step:,}"
        yield from _section(heading, _wrapped(printable(trigger.text, 400) or "(empty)"))
    yield from _section("What to change", _wrapped(loop.advice))
    yield from _section("If it was healthy, add to the policy", iter(loop.exemption.splitlines()))


def _section(heading: str, lines: Iterator[str]) -> Iterator[str]:
    if body := [f"    {line}".rstrip() for line in lines]:
        yield from ("", f"  {typer.style(heading, underline=True)}", *body)


def _wrapped(text: str, indent: int = 0) -> Iterator[str]:
    return (" " * indent + line for line in textwrap.wrap(printable(text), _WIDTH - 4))
