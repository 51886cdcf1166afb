"""From findings to the steps of each loop: where it began, and how far it went on."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from loopstop_detection.findings import Action, Finding, Mark
from loopstop_detection.novelty.words import folded
from loopstop_detection.phrases import COURTESIES, GO_ROUND_AGAIN, found_in
from loopstop_detection.postmortem.trail import Entry, Trail
from loopstop_detection.step import Kind

_OF_A_TEAM = ("delegation", "courtesies")
_STALLS = (
    *("repeat", "cycle", "rewording", "retry", "hint", "empty_replies", "refusals"),
    *("recent_call", "low_progress", *_OF_A_TEAM),
)
_STRENGTH = list(Action)

# In these loops a lap may look new, so something else has to show that it goes on.
_GOES_ON: dict[str, Callable[[Entry], bool]] = {
    "hint": lambda entry: bool(found_in(folded(entry.view.gave or ""), GO_ROUND_AGAIN)),
    "retry": lambda entry: entry.view.failed,
    "courtesies": lambda entry: bool(found_in(folded(f"{entry.view.given} {entry.view.gave}"), COURTESIES)),
}


@dataclass(eq=False)
class Episode:
    finding: Finding
    found_at: Entry
    last_progress: Entry | None
    # The steps that the finding points at, and those that brought nothing new.
    shown_by: list[Entry]
    wasted: list[Entry] = field(default_factory=list)

    @property
    def is_stall(self) -> bool:
        return self.finding.detector in _STALLS


def episodes(trail: Trail, made_live: Iterable[Finding]) -> list[Episode]:
    """`made_live` may hold findings that the replay did not make, as under an agent's own policy."""
    if not trail.entries:
        return []
    found: list[Episode] = []
    owners: dict[int, Episode] = {}
    told: set[str] = set()
    for episode in sorted(
        _candidates(trail, made_live), key=lambda one: (not one.is_stall, one.found_at.number)
    ):
        owner = owners.get(episode.found_at.number)
        if owner and _STRENGTH.index(episode.finding.action) > _STRENGTH.index(owner.finding.action):
            # The loop is named by what would stop it, unless that is only the budget behind it.
            if episode.is_stall:
                owner.finding, owner.found_at = episode.finding, episode.found_at
        elif owner is None and episode.is_stall:
            wasted = _wasted(episode, trail.entries)
            # A loop that goes on is found again and again.
            owner = next(
                (owners[one.number] for one in _with_start(episode, wasted) if one.number in owners), None
            )
            if owner is None or owner.finding.id != episode.finding.id:
                found.append(owner := episode)
            owner.wasted += [entry for entry in wasted if entry.number not in owners]
            owners |= {entry.number: owner for entry in wasted if entry.number not in owners}
        elif owner is None and episode.finding.id not in told:
            found.append(episode)
        told.add(episode.finding.id)
    for episode in found:
        episode.wasted.sort(key=lambda entry: entry.number)
    return found


def _candidates(trail: Trail, made_live: Iterable[Finding]) -> Iterable[Episode]:
    entries = trail.entries

    def numbered(number: int) -> Entry:
        return entries[min(max(number, 1), len(entries)) - 1]

    for finding, number in trail.findings:
        start = numbered(finding.last_progress.number) if finding.last_progress else None
        yield Episode(finding, numbered(number), start, [numbered(mark.number) for mark in finding.steps])

    # A process numbers only its own steps, so these go by their spans.
    replayed, by_span = (
        {finding.id for finding, _ in trail.findings},
        {one.step.span_id: one for one in entries},
    )

    def marked(mark: Mark | None) -> Entry | None:
        return by_span.get(mark.span_id) if mark else None

    for finding in made_live:
        if finding.id not in replayed:
            shown = [entry for mark in finding.steps if (entry := marked(mark))]
            at = shown[-1] if shown else numbered(finding.after_llm_calls + finding.after_tool_calls)
            yield Episode(finding, at, marked(finding.last_progress), shown)


def _with_start(episode: Episode, wasted: list[Entry]) -> list[Entry]:
    return [*([episode.last_progress] if episode.last_progress else []), *wasted]


def _wasted(episode: Episode, entries: list[Entry]) -> list[Entry]:
    finding, found_at = episode.finding, episode.found_at
    of_a_team = finding.detector in _OF_A_TEAM
    branches = {id(entry.branch) for entry in (found_at, *episode.shown_by)}
    runs = {found_at.run, *(entry.run for entry in episode.shown_by)}
    agents = {name for entry in episode.shown_by for name in (entry.view.agent, entry.given_by)}
    agents |= {entry.view.name for entry in episode.shown_by if entry.step.kind is Kind.HANDOFF}

    def takes_part(entry: Entry) -> bool:
        if of_a_team:
            return id(entry.branch) in branches or entry.view.agent in agents
        return id(entry.branch) in branches and entry.run in runs

    first = min(entry.number for entry in (found_at, *episode.shown_by))
    start = episode.last_progress.number if episode.last_progress else first - 1
    wasted = list(filter(takes_part, entries[start : found_at.number]))
    goes_on, undecided = _GOES_ON.get(finding.detector, lambda _: False), []
    for index in range(found_at.number, len(entries)):
        if not takes_part(entry := entries[index]):
            continue
        is_new = entry.is_new_to_team if of_a_team else entry.view.novelty == "new"
        if is_new and not goes_on(entry):
            # The request that led to progress was no waste.
            return wasted
        undecided.append(entry)
        if entry.step.kind is not Kind.MODEL or not entry.view.asks_for:
            wasted += undecided
            undecided = []
    return wasted + undecided
