"""Reading sessions back. Every value reaches ClickHouse as a parameter, never as part of a query's text."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from clickhouse_connect.driver.exceptions import ClickHouseError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from loopstop_detection.findings import Finding
from loopstop_detection.report import each_once
from loopstop_processor.errors import Unavailable
from loopstop_processor.store import chunks
from loopstop_processor.store.clients import Clients
from loopstop_processor.store.database import brief

_NAMES_PER_QUERY = 1000
# A server takes 128 KiB in one parameter, and quoting can double a name.
_NAME_BYTES_PER_QUERY = 60_000
_PART_BYTES = 4 << 20
_SPANS = """
    SELECT session_id, trace_id, span_id, token, toUnixTimestamp64Milli(received_at),
        envelope, body, chunk_ids
    FROM spans WHERE session_id IN {names:Array(String)}
"""
_CHUNKS = "SELECT session_id, id, content FROM chunks WHERE session_id IN {names:Array(String)}"
_BINARY = ("envelope", "body", "chunk_ids")


@dataclass(frozen=True)
class SessionNames:
    id: str
    # The id and all of its aliases. A row keeps the name that its session had when it arrived.
    every: list[str]


class StoredSpan(NamedTuple):
    # The name that its session had when it arrived.
    name: str
    trace_id: str
    span_id: str
    token: str
    received_ms: int
    envelope: bytes
    body: bytes


def as_request(spans: Iterable[StoredSpan]) -> ExportTraceServiceRequest:
    """Each span once, and just as it was sent."""
    request = ExportTraceServiceRequest()
    groups: dict[bytes, Any] = {}
    for span in {(span.trace_id, span.span_id): span for span in spans}.values():
        if span.envelope not in groups:
            groups[span.envelope] = request.resource_spans.add()
            groups[span.envelope].MergeFromString(span.envelope)
        groups[span.envelope].scope_spans[0].spans.add().MergeFromString(span.body)
    return request


def in_parts(spans: Iterable[StoredSpan]) -> Iterator[ExportTraceServiceRequest]:
    """Each span once, a few megabytes at a time."""
    part: list[StoredSpan] = []
    size, seen = 0, set[tuple[str, str]]()
    for span in spans:
        if (span.trace_id, span.span_id) not in seen:
            seen.add((span.trace_id, span.span_id))
            part.append(span)
            size += len(span.body)
        if size >= _PART_BYTES:
            yield as_request(part)
            part, size = [], 0
    if part:
        yield as_request(part)


class Reader:
    def __init__(self, clients: Clients, recalling: bool = False) -> None:
        """Sessions come back on a client of their own, so that they wait behind nobody's query."""
        self._client = clients.for_recalling if recalling else clients.for_reading

    def names(self, name: str) -> SessionNames:
        """The session that this id or alias stands for."""
        session_id = self.resolve([name])[name]
        return SessionNames(session_id, list(self.with_aliases([session_id])))

    def spans(self, session: SessionNames) -> ExportTraceServiceRequest:
        """The session's spans, each once and just as it was sent."""
        return as_request(self.stored_spans(session.every))

    def spans_in_parts(self, session: SessionNames) -> Iterator[ExportTraceServiceRequest]:
        """The same, put together a few megabytes at a time. Only the first part needs the store."""
        yield from in_parts(self.stored_spans(session.every))

    def stored_spans(self, names: Iterable[str]) -> Iterator[StoredSpan]:
        """All under these names, with their copies. Each is put together when it is taken."""
        rows = self.among(_SPANS, names, _BINARY)
        contents = self.among(_CHUNKS, {row[0] for row in rows if row[-1]}, ("id", "content"))
        return _whole(rows, {chunk: content for _, chunk, content in contents})

    def some_spans(self, names: Iterable[str], condition: str, **values: Any) -> Iterator[StoredSpan]:
        """Those that also meet this SQL. No other span's chunks are read."""
        rows = self.among(f"{_SPANS} AND {condition}", names, _BINARY, **values)
        wanted = {(row[0], chunk) for row in rows for chunk in chunks.ids_in(row[-1])}
        contents: dict[bytes, bytes] = {}
        while found := self._chunks(sorted(wanted)):
            contents |= {chunk: content for _, chunk, content in found}
            listed = ((name, chunks.listed_in(chunk, content)) for name, chunk, content in found)
            wanted = {(name, chunk) for name, ids in listed for chunk in ids if chunk not in contents}
        return _whole(rows, contents)

    def _chunks(self, wanted: list[tuple[str, bytes]]) -> list[Any]:
        query = _CHUNKS + " AND id IN arrayMap(id -> toFixedString(unhex(id), 16), {ids:Array(String)})"
        found = []
        for start in range(0, len(wanted), _NAMES_PER_QUERY):
            names, ids = zip(*wanted[start : start + _NAMES_PER_QUERY], strict=True)
            found += self.among(query, set(names), ("id", "content"), ids=[one.hex() for one in ids])
        return found

    def holdings(self, names: list[str]) -> tuple[dict[str, str], dict[tuple[str, str], str]]:
        """The session that each name stands for, and that of each of their spans, by trace and span id."""
        resolved = self.resolve(names)
        sessions = self.with_aliases(resolved.values())
        query = "SELECT session_id, trace_id, span_id FROM spans WHERE session_id IN {names:Array(String)}"
        return resolved, {(row[1], row[2]): sessions[row[0]] for row in self.among(query, sessions)}

    def findings(self, session: SessionNames) -> list[Finding]:
        return each_once([finding for _, finding in self.findings_under(session.every)])

    def findings_under(self, names: Iterable[str]) -> list[tuple[str, Finding]]:
        rows = self.among(
            "SELECT session_id, body FROM findings WHERE session_id IN {names:Array(String)} "
            "ORDER BY received_at",
            names,
        )
        return [(name, Finding.model_validate_json(body)) for name, body in rows]

    def _targets(self, aliases: Iterable[str]) -> dict[str, str]:
        # A restarted server may give one trace a second session. The first stands.
        query = (
            "SELECT alias, argMin(session_id, received_at) FROM aliases "
            "WHERE alias IN {names:Array(String)} GROUP BY alias"
        )
        return dict(self.among(query, aliases))

    def resolve(self, names: list[str]) -> dict[str, str]:
        targets: dict[str, str] = {}
        unknown = set(names)
        while found := self._targets(unknown):
            targets |= found
            unknown = set(found.values()) - targets.keys()
        resolved = {}
        for name in names:
            passed, last = {name}, name
            while last in targets and targets[last] not in passed:
                last = targets[last]
                passed.add(last)
            resolved[name] = last
        return resolved

    def with_aliases(self, session_ids: Iterable[str]) -> dict[str, str]:
        """Maps these sessions' ids, and each of their aliases, to the session's id."""
        sessions = {session_id: session_id for session_id in session_ids}
        newest = set(sessions)
        while newest:
            rows = self.among("SELECT alias FROM aliases WHERE session_id IN {names:Array(String)}", newest)
            targets = self._targets({alias for (alias,) in rows} - sessions.keys())
            found = {alias: sessions[target] for alias, target in targets.items() if target in sessions}
            sessions |= found
            newest = set(found)
        return sessions

    def among(self, query: str, names: Iterable[str], binary: Sequence[str] = (), **more: Any) -> list[Any]:
        return [row for some in _portions(names) for row in self.query(query, {"names": some} | more, binary)]

    def query(self, query: str, parameters: dict[str, Any], binary: Sequence[str] = ()) -> Sequence[Any]:
        try:
            formats: dict[str, Any] = dict.fromkeys(binary, "bytes")
            return self._client().query(query, parameters, column_formats=formats).result_rows
        except ClickHouseError as error:
            raise Unavailable(f"the store cannot be read: {brief(error)}") from error

    def keep(self, table: str, rows: Sequence[dict[str, Any]]) -> None:
        """Store what was worked out from a reading. On this client, it never holds up the writer."""
        if not rows:
            return
        try:
            self._client().insert(table, [list(row.values()) for row in rows], list(rows[0]))
        except ClickHouseError as error:
            raise Unavailable(f"the store cannot be written: {brief(error)}") from error


def _portions(names: Iterable[str]) -> Iterator[list[str]]:
    some, size = list[str](), 0
    for name in names:
        length = len(name.encode(errors="replace")) + 2
        if some and (len(some) == _NAMES_PER_QUERY or size + length > _NAME_BYTES_PER_QUERY):
            yield some
            some, size = [], 0
        some.append(name)
        size += length
    if some:
        yield some


def _whole(rows: list[Any], contents: dict[bytes, bytes]) -> Iterator[StoredSpan]:
    joined: dict[bytes, bytes] = {}
    for *row, body, chunk_ids in rows:
        # With a chunk missing, it has expired or is being deleted, and its chunks went first.
        with suppress(KeyError):
            yield StoredSpan._make((*row, body or chunks.join(chunk_ids, contents, joined)))
