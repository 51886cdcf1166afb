"""The queries behind the lists of sessions and of loops."""

import re
from datetime import UTC, datetime
from typing import Any

from loopstop_processor.history.shapes import LoopGroup, SessionPage, SessionQuery, SessionSummary
from loopstop_processor.store.reader import Reader
from loopstop_processor.store.rows import now_ms

_FILTERS = {
    "q": """(
        session_id = {named:String} OR session_id ILIKE {q:String}
        OR arrayExists(word -> word ILIKE {q:String}, users)
        OR arrayExists(word -> word ILIKE {q:String}, services)
        OR arrayExists(word -> word ILIKE {q:String}, agents)
        OR arrayExists(word -> word ILIKE {q:String}, tools)
    )""",
    "service": "has(services, {service:String})",
    "user": "has(users, {user:String})",
    "verdict": "verdict = {verdict:String}",
    "detector": "has(detectors, {detector:String})",
    "fingerprint": "session_id IN (SELECT session_id FROM loops WHERE fingerprint = {fingerprint:String})",
    "before": "(heard, tie) < ({heard:Int64}, {tie:UInt64})",
}
_SUMMARIES = """
    SELECT session_id, services, users, toUnixTimestamp64Milli(started_at), steps, tokens, verdict, finding
    FROM sessions FINAL WHERE session_id IN {names:Array(String)}
"""
_LOOPS = """
    WITH toUnixTimestamp64Milli(began_at) AS began, began >= {since:Int64} AS counts,
        (ifNull(wasted_dollars, 0), ifNull(wasted_tokens, 0), wasted_steps, began) AS waste
    SELECT fingerprint, argMax(title, began), arraySort(groupUniqArrayIf(detector, counts)),
        argMaxIf(action, indexOf(['warn', 'pause', 'kill'], action), counts), argMax(service, began),
        maxMapIf([version], [began + 1], counts AND version != ''), uniqExactIf(session_id, counts),
        countIf(counts) AS sightings, countIf(counts AND stopped), sumIf(wasted_steps, counts) AS steps,
        sumIf(wasted_tokens, counts) AS tokens, sumIf(wasted_dollars, counts) AS dollars,
        min(began), max(began), argMaxIf((session_id, summary), waste, counts)
    FROM loops WHERE {service:String} IN ('', service) GROUP BY fingerprint HAVING sightings > 0
    ORDER BY ifNull(dollars, 0) DESC, ifNull(tokens, 0) DESC, steps DESC, sightings DESC, fingerprint
    LIMIT {limit:UInt32}
"""


def sessions(reader: Reader, query: SessionQuery) -> SessionPage:
    values: dict[str, Any] = {name: getattr(query, name) for name in _FILTERS if getattr(query, name)}
    conditions = ["heard >= {since:Int64}", *(_FILTERS[name] for name in values)]
    if query.q:
        values["named"] = reader.resolve([query.q])[query.q]
        values["q"] = "%" + re.sub(r"([%_\\])", r"\\\1", query.q) + "%"
    if query.before:
        heard, tie = query.before.split("-")
        values |= {"heard": int(heard), "tie": int(tie, 16)}
    # The page is chosen first, so that only its own rows are read whole.
    chosen = reader.query(
        "SELECT session_id, toUnixTimestamp64Milli(last_received_at) AS heard, cityHash64(session_id) AS tie "
        f"FROM sessions FINAL WHERE {' AND '.join(conditions)} "
        "ORDER BY heard DESC, tie DESC LIMIT {limit:UInt32}",
        values | {"since": _ago(query.since_seconds), "limit": query.limit + 1},
    )
    places = {name: (heard, f"{heard}-{tie:016x}") for name, heard, tie in chosen[: query.limit]}
    found = {
        name: SessionSummary(
            session_id=name,
            services=services,
            users=users,
            started_at=_time(started),
            last_received_at=_time(places[name][0]),
            steps=steps,
            tokens=tokens,
            live_verdict=verdict,
            finding=finding,
            cursor=places[name][1],
        )
        for name, services, users, started, steps, tokens, verdict, finding in reader.among(
            _SUMMARIES, places
        )
    }
    return SessionPage(
        sessions=[found[name] for name in places if name in found],
        next=places[chosen[query.limit - 1][0]][1] if len(chosen) > query.limit else None,
    )


def loops(reader: Reader, since_seconds: float | None, service: str, limit: int) -> list[LoopGroup]:
    rows = reader.query(_LOOPS, {"since": _ago(since_seconds), "service": service, "limit": limit})
    return [_group(*row) for row in rows]


def _group(fingerprint: str, title: str, detectors: list[str], *rest: Any) -> LoopGroup:
    action, service, versions, sessions, loops, stopped, steps, tokens, dollars, first, last, example = rest
    return LoopGroup(
        fingerprint=fingerprint,
        title=title,
        detectors=detectors,
        action=action,
        service=service,
        versions=[version for _, version in sorted(zip(versions[1], versions[0], strict=True))],
        sessions=sessions,
        loops=loops,
        stopped=stopped,
        wasted_steps=steps,
        wasted_tokens=tokens,
        wasted_dollars=dollars and round(dollars, 6),
        first_seen=_time(first),
        last_seen=_time(last),
        example_session=example[0],
        example_summary=example[1],
    )


def _ago(seconds: float | None) -> int:
    return 0 if seconds is None else int(max(0, now_ms() - seconds * 1000))


def _time(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)
