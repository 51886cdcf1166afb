"""Adding up what is stored of sessions, under all their names and with each span once."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from loopstop_detection.findings import Finding
from loopstop_detection.report import each_once
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.store.reader import Reader

# The most that a column can hold. A sender may claim any number.
MOST_TOKENS = 2**64 - 1

_EACH_SPAN = """
    SELECT session_id, cityHash64(trace_id, span_id) AS span, started_at, received_at, service, user, agent,
        tool, name, input_tokens, kind IN ('model', 'tool', 'handoff') AS is_step,
        if(kind = 'model', coalesce(input_tokens + output_tokens, input_tokens, output_tokens), NULL) AS used
    FROM spans WHERE session_id IN {names:Array(String)}
"""
_BY_NAME = f"""
    SELECT session_id, toUnixTimestamp64Milli(min(started_at)), toUnixTimestamp64Milli(max(received_at)),
        groupUniqArray(1000)(service), groupUniqArray(1000)(user), groupUniqArray(1000)(agent),
        groupUniqArray(1000)(tool), count(), sum(is_step), sum(used), uniqIf(name, used > 0) > 1
    FROM ({_EACH_SPAN} ORDER BY received_at DESC LIMIT 1 BY session_id, span) GROUP BY session_id
"""
# Two instrumentors report one call's usage under two names. Telling that for sure would take a replay.
_TWINS = f"""
    SELECT session_id, sum(surplus), sum(surplus * used) FROM (
        SELECT session_id, used, sum(calls) - max(calls) AS surplus FROM (
            SELECT session_id, service, input_tokens, used, uniqExact(span) AS calls FROM ({_EACH_SPAN})
            WHERE used > 0 GROUP BY session_id, service, input_tokens, used, name
        ) GROUP BY session_id, service, input_tokens, used
    ) WHERE surplus > 0 GROUP BY session_id
"""


@dataclass(slots=True)
class Tally:
    session_id: str
    started_ms: int
    last_received_ms: int
    # Those that have spans.
    names: list[str] = field(default_factory=list)
    services: set[str] = field(default_factory=set)
    users: set[str] = field(default_factory=set)
    agents: set[str] = field(default_factory=set)
    tools: set[str] = field(default_factory=set)
    spans: int = 0
    steps: int = 0
    tokens: int | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def revision(self) -> tuple[int, int]:
        """Changes when the session does, and not when its spans are sent again."""
        return self.spans, len(self.findings)

    @property
    def aliases(self) -> list[str]:
        return [name for name in self.names if name != self.session_id]

    def count(self, spans: int, steps: int, tokens: int | None) -> None:
        self.spans += spans
        self.steps = max(0, self.steps + steps)
        if tokens is not None:
            self.tokens = min(max(0, (self.tokens or 0) + tokens), MOST_TOKENS)


def tallies(reader: Reader, names: Iterable[str]) -> list[Tally]:
    """One for each session that these ids or aliases stand for, if it has spans."""
    sessions = reader.with_aliases(reader.resolve(list(names)).values())
    made: dict[str, Tally] = {}
    rows = reader.among(_BY_NAME, sessions)
    for name, started, received, *words, spans, steps, tokens, _ in rows:
        right_of_way.give_way()
        tally = made.setdefault(sessions[name], Tally(sessions[name], started, received))
        tally.names.append(name)
        tally.started_ms = min(tally.started_ms, started)
        tally.last_received_ms = max(tally.last_received_ms, received)
        for known, more in zip((tally.services, tally.users, tally.agents, tally.tools), words, strict=True):
            known.update(filter(None, more))
        tally.count(spans, steps, tokens)
    _count_across_names(reader, [tally for tally in made.values() if len(tally.names) > 1])
    for name, calls, tokens in reader.among(_TWINS, (name for name, *_, is_mixed in rows if is_mixed)):
        made[sessions[name]].count(0, -calls, -tokens)
    for name, finding in reader.findings_under(sessions):
        if sessions[name] in made:
            made[sessions[name]].findings.append(finding)
    for tally in made.values():
        tally.findings = each_once(tally.findings)
    return list(made.values())


def _count_across_names(reader: Reader, split: list[Tally]) -> None:
    """A span that is sent again after its session became known is stored under two names."""
    owners = {name: tally for tally in split for name in tally.names}
    for tally in split:
        tally.spans, tally.steps, tally.tokens = 0, 0, None
    seen: set[tuple[str, int]] = set()
    query = f"SELECT session_id, span, is_step, used FROM ({_EACH_SPAN})"
    for name, span, is_step, tokens in reader.among(query, owners):
        right_of_way.give_way()
        if (key := (owners[name].session_id, span)) not in seen:
            seen.add(key)
            owners[name].count(1, is_step, tokens)
