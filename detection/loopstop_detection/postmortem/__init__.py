"""A post-mortem: where progress ended, what the loop was, what set it off, what it wasted, what to change."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from itertools import accumulate

from loopstop_detection import replay
from loopstop_detection.findings import Finding
from loopstop_detection.policy import Policy
from loopstop_detection.postmortem import advice, figures, wording
from loopstop_detection.postmortem.episodes import Episode, episodes
from loopstop_detection.postmortem.shapes import Cost, Halt, Loop, PostMortem, Trigger
from loopstop_detection.postmortem.timeline import stretches
from loopstop_detection.postmortem.trail import Entry, Trail, cost_of
from loopstop_detection.report import Report, each_once
from loopstop_detection.step import Kind, Step
from loopstop_detection.text import digest, encodable, printable

# One fault in a tool shows as any of these, from one session to the next.
_STUCK_ON_TOOLS = ("repeat", "cycle", "rewording", "retry", "hint", "recent_call")
_SERIAL = re.compile(r"[0-9a-f]{8,}(?:-[0-9a-f]{4,})*|\d+")
_ERROR_TYPE = re.compile(r"\b[A-Z]\w*(?:Error|Exception)\b")
_MOST_HALTS = 100


def post_mortem(
    session_id: str,
    steps: Iterable[Step],
    policy: Policy,
    live_findings: Iterable[Finding] = (),
    pause: Callable[[], None] = lambda: None,
) -> PostMortem:
    """For the steps of one session. `live_findings` are those that a server made at the time.

    `pause` is called between steps, so that a server can let more urgent work go first.
    """
    steps = replay.distinct(steps)
    trail = Trail(policy, min(step.start_ns for step in steps), pause)
    report = replay.report(session_id, steps, policy, trail)
    report.live_findings = each_once([*report.live_findings, *live_findings])
    entries = trail.entries
    ends = list(accumulate((entry.step.end_ns for entry in entries), max))
    stops = [(step.stop, bisect_right(ends, step.end_ns)) for step in steps if step.stop]

    def loop_of(episode: Episode) -> Loop:
        runs = {episode.found_at.run, *episode.finding.runs}
        end = max([episode.found_at, *episode.wasted], key=lambda entry: entry.number).number
        # Another agent of the run may take a few more steps before the refusal.
        later = [entry for entry in entries[end : end + 50] if entry.branch is episode.found_at.branch]
        before = next((entry.number for entry in later if entry.run in runs), len(entries) + 1)
        stopped = (
            at for stop, at in stops if stop.run in runs and end <= at and (at < before or not episode.wasted)
        )
        return _loop(episode, end, next(stopped, None), policy, report)

    found = [
        (episode, loop_of(episode)) for episode in episodes(trail, report.findings + report.live_findings)
    ]
    found.sort(key=lambda pair: _rank(pair[1]))
    ranked, loops = [episode for episode, _ in found], [loop for _, loop in found]
    wasted = [entry for episode in ranked for entry in episode.wasted]
    halts = [Halt(after_step=at, reason=stop.reason) for stop, at in stops[:_MOST_HALTS]]
    total = cost_of(entry.view for entry in entries)
    return PostMortem(
        report=report,
        summary=_summary(loops, halts, total),
        loops=loops,
        waste=cost_of(entry.view for entry in wasted) if wasted else None,
        total=total,
        halts=halts,
        timeline=stretches(entries, ranked),
        bars=figures.bars(entries, {entry.number for entry in wasted}),
        edges=figures.edges(entries, ranked),
        steps=[entry.view for entry in entries],
    )


def _loop(episode: Episode, end: int, stopped_at: int | None, policy: Policy, report: Report) -> Loop:
    finding, found_at, wasted = episode.finding, episode.found_at, episode.wasted
    first = (wasted or episode.shown_by or [found_at])[0]
    about = wasted or [found_at]
    agents = _agents(about)
    with_tools = wasted or (about if finding.detector == "burst" else [])
    tools = sorted({entry.view.name for entry in with_tools if entry.step.kind is Kind.TOOL})
    waste = cost_of(entry.view for entry in wasted) if wasted else None
    afterwards = [entry.view for entry in wasted if entry.number > found_at.number]
    sentences = [
        wording.what_happened(episode, first.number, agents, tools),
        wording.outcome(episode, end, stopped_at),
        f"Wasted: {wording.spent(waste)}." if waste else "",
    ]
    # Of several services in one loop, always the same is named.
    home = min((entry.step for entry in about), key=lambda step: step.service)
    return Loop(
        fingerprint=_fingerprint(episode, agents, tools),
        title=wording.title(finding.detector, agents, tools),
        summary=printable(" ".join(filter(None, sentences))),
        detector=finding.detector,
        action=finding.action,
        finding=finding.id,
        service=encodable(home.service),
        version=encodable(home.version),
        agents=agents,
        tools=tools,
        began_at=datetime.fromtimestamp(first.step.start_ns / 1e9, UTC),
        last_progress=episode.last_progress.number if episode.last_progress else None,
        onset=first.number,
        found_at=found_at.number,
        end=end,
        stopped_at=stopped_at,
        waste=waste,
        avoidable=cost_of(afterwards) if afterwards and stopped_at is None else None,
        trigger=_trigger(episode, tools),
        advice=advice.advice(episode, tools),
        exemption=advice.exemption(episode, tools, policy, report),
    )


def _agents(entries: list[Entry]) -> list[str]:
    """Some senders name the agent on hand-offs or tools alone. Its other steps are not one more agent's."""
    named = {entry.step.service for entry in entries if not entry.is_nameless}
    passes = {entry.view.name for entry in entries if entry.step.kind is Kind.HANDOFF}
    passes |= {entry.given_by for entry in entries}
    return sorted({
        entry.view.agent
        for entry in entries
        if not entry.is_nameless or entry.step.service not in named or entry.view.agent in passes
    })  # fmt: skip


def _fingerprint(episode: Episode, agents: list[str], tools: list[str]) -> str:
    """Arguments, results, counts and versions are left out: they differ between sightings of one fault."""
    detector, last = episode.finding.detector, episode.found_at.view
    kind = "stuck" if tools and detector in _STUCK_ON_TOOLS else detector
    services = sorted({entry.step.service for entry in (episode.found_at, *episode.wasted)})
    roles = sorted({_SERIAL.sub("#", agent) for agent in agents})
    errors = _ERROR_TYPE.findall(last.gave or "")[-1:] if tools and last.failed else []
    return f"{digest(kind, *services, '|', *roles, '|', *tools, '|', *errors):016x}"


def _trigger(episode: Episode, tools: list[str]) -> Trigger | None:
    """The first of the results that the agent would not accept, or the list that it worked through."""
    start = episode.last_progress
    candidates: list[Entry] = []
    if episode.finding.detector == "fan_out" and start and start in episode.shown_by:
        candidates = [start]
    elif episode.finding.detector in _STUCK_ON_TOOLS:
        # For a run of failures, the last progress is the last success.
        is_first_lap = (
            start and start.view.name in tools and start.view.failed >= episode.found_at.view.failed
        )
        candidates = [*([start] if start and is_first_lap else []), *episode.wasted]
    for view in (entry.view for entry in candidates):
        if view.kind == "tool" and view.gave is not None:
            return Trigger(step=view.number, tool=view.name, text=view.gave)
    return None


def _rank(loop: Loop) -> tuple[float, ...]:
    waste = loop.waste
    return (
        (-(waste.dollars or 0), -(waste.tokens or 0), -waste.steps)
        if waste
        else (0, 0, loop.action == "warn")
    )


def _summary(loops: list[Loop], halts: list[Halt], total: Cost) -> str:
    if loops:
        others = len(loops) - 1
        return loops[0].summary + (f" It has {wording.count(others, 'other finding')}." if others else "")
    if not total.steps:
        return (
            printable(f"Refused before its first step: {halts[0].reason}.") if halts else "It has no steps."
        )
    stopped = f" Stopped at step {halts[0].after_step:,}: {halts[0].reason.rstrip('.')}." if halts else ""
    used = f" Used: {wording.spent(total)}." if total.tokens is not None else ""
    return printable(f"No loop was found in {wording.count(total.steps, 'step')}.{stopped}{used}")
