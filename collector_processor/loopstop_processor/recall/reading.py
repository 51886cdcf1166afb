"""Reading the pasts of many sessions with a few queries."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from loopstop_detection.policy import Policy
from loopstop_processor.recall.past import Past, replayed
from loopstop_processor.store.extents import Extent, extents, latest
from loopstop_processor.store.reader import Reader, StoredSpan

# Of one session, and so also of the sessions that are read together.
MOST_RECALLED = Extent(spans=10_000, size=64 << 20)
_NOTHING = Extent(0, 0)


@dataclass(slots=True, eq=False)
class Ask:
    session: str
    token: str
    policy: Policy
    # Spans that were received from this moment on are in the asker's own hands.
    before_ms: int
    # A trace that has just turned out to be part of the session, which the store may not know yet.
    trace: str = ""


@dataclass(slots=True)
class _Wanted:
    ask: Ask
    session: str
    # Those that have spans.
    names: list[str]
    extent: Extent
    on_record: set[str]


def pasts(reader: Reader, asks: list[Ask]) -> Iterator[tuple[Ask, Past]]:
    """One for each, the smallest first. Raises Unavailable."""
    for group in _groups(sorted(_wanted(reader, asks), key=lambda wanted: wanted.extent.size)):
        names = [name for wanted in group for name in wanted.names]
        fits = group[0].extent.fits(MOST_RECALLED)
        by_name: dict[str, list[StoredSpan]] = defaultdict(list)
        for span in reader.stored_spans(names) if fits else latest(reader, names, MOST_RECALLED)[0]:
            by_name[span.name].append(span)
        for wanted in group:
            ask, stored = wanted.ask, (span for name in wanted.names for span in by_name[name])
            own = [span for span in stored if span.token == ask.token and span.received_ms < ask.before_ms]
            yield ask, replayed(wanted.session, own, wanted.on_record, ask.policy)


def _wanted(reader: Reader, asks: list[Ask]) -> Iterator[_Wanted]:
    resolved = reader.resolve([name for ask in asks for name in (ask.session, ask.trace) if name])
    sessions = reader.with_aliases(resolved.values())
    stored = extents(reader, sessions)
    names: dict[str, list[str]] = defaultdict(list)
    for name in stored:
        names[sessions[name]].append(name)
    on_record: dict[str, set[str]] = defaultdict(set)
    for name, finding in reader.findings_under(sessions if stored else ()):
        on_record[sessions[name]].add(finding.id)
    for ask in asks:
        session = resolved[ask.session]
        # A trace that the store has given to another session stays with that one.
        parts = {session, ask.trace} if resolved.get(ask.trace) == ask.trace else {session}
        own = [name for part in parts for name in names[part]]
        extent = sum((stored[name] for name in own), _NOTHING)
        yield _Wanted(ask, session, own, extent, {one for part in parts for one in on_record[part]})


def _groups(every: list[_Wanted]) -> Iterator[list[_Wanted]]:
    """One that is too large is in a group of its own."""
    group: list[_Wanted] = []
    total = _NOTHING
    for wanted in every:
        if group and not (total + wanted.extent).fits(MOST_RECALLED):
            yield group
            group, total = [], _NOTHING
        group.append(wanted)
        total += wanted.extent
    if group:
        yield group
