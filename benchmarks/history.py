"""How long do the lists take with 10 million spans stored, and how long a session of 10,000 steps?

    python benchmarks/history.py [--spans 10000000] [--steps 10000]

The store is the embedded engine, in a temporary folder. It is filled inside ClickHouse: sessions of 20
spans over 30 days, each with an alias, among 20 services and 50,000 users. One in 20 has a finding and a
loop, of 200 fingerprints. They have every column but the protobuf, which no list reads. The migration then
makes the table of sessions, as it would in an upgrade.

The long session is sent over OTLP, and loops for its second half. The server is restarted once it has
examined that, so `first` finds nothing in memory. Each time is that of one HTTP request on loopback, until
its last byte. The rows marked `growing` each follow an export of more steps, so nothing that was kept is up
to date.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import orjson
from engine import spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from serving import prepare, server
from workload import as_protobuf

from loopstop_processor.store import schema
from loopstop_processor.store.database import Database

_TIMES = 10
_SPANS_AN_EXPORT = 500
_PATIENCE_SECONDS = 300
_EACH_SESSION = """
    WITH number AS n, lower(hex(MD5(toString(n)))) AS trace, concat('chat-', substring(trace, 1, 16)) AS id,
        now64(3) - toIntervalMillisecond(3600000 + intDiv(n * 2592000000, {sessions:UInt64})) AS at,
        cityHash64(n) % 200 AS fault, concat('service-', toString(fault % 20)) AS service
"""
_SESSIONS = "FROM numbers({sessions:UInt64})"
# A server that starts looks at the latest sessions again, and these have no protobuf to replay.
_LOOPED = f"{_SESSIONS} WHERE n % 20 = 0 AND at < now64(3) - INTERVAL 2 HOUR"
_SPAN_COLUMNS = """
    session_id, trace_id, span_id, name, kind, service, agent, user, model, tool, input_tokens, output_tokens,
    started_at, ended_at, received_at
"""
_FILL = (
    f"""INSERT INTO spans ({_SPAN_COLUMNS}) {_EACH_SESSION}
    SELECT id, trace, leftPad(hex(place), 16, '0'), 'step', if(place % 2, 'tool', 'model'), service,
        concat('agent-', toString(n % 50)), concat('user-', toString(n % 50000)), 'gpt-4o-mini',
        if(place % 2, concat('tool_', toString((n + place % 8) % 300)), ''), 2000, 50,
        at - toIntervalSecond(21 - place), at - toIntervalSecond(20 - place), at
    {_SESSIONS} ARRAY JOIN range(20) AS place SETTINGS max_block_size = 2000""",
    f"INSERT INTO aliases {_EACH_SESSION} SELECT trace, id, at {_SESSIONS}",
    f"""INSERT INTO findings {_EACH_SESSION}
    SELECT id, trace, 'repeat', 'kill', {{finding:String}}, at {_LOOPED}""",
)
_FILL_LOOPS = f"""INSERT INTO examinations {_EACH_SESSION}
    SELECT id, at, 20, 1, [(
        leftPad(toString(fault), 16, '0'), 'agent repeats search', repeat('From step 3, search ran. ', 6),
        'repeat', 'kill', service, toString(toWeek(at)), at, true, 10, n % 9000, n % 9000 / 1e5
    )], at {_LOOPED}"""
_FINDING = {
    "id": "f",
    "detector": "repeat",
    "action": "kill",
    "after_llm_calls": 5,
    "after_tool_calls": 5,
    "message": "search ran 5 times with the same arguments and result",
    "steps": [],
    "runs": [],
    "last_progress": None,
    "mode": "enforce",
    "policy": "",
}
_LISTS = (
    "/api/v1/sessions",
    "/api/v1/sessions?q=user-4242",
    "/api/v1/sessions?q=found-nowhere",
    "/api/v1/sessions?service=service-7&verdict=kill",
    "/api/v1/sessions?fingerprint=0000000000000007",
    "/api/v1/loops",
    "/sessions",
    "/sessions?q=found-nowhere",
    "/loops",
)
_LONG = ("/session?id=long", "/api/v1/postmortems/long")


def fill(data: Path, total: int) -> None:
    """In a process of its own, since the embedded engine holds its folder until then."""
    client = Database(data / "clickhouse").create()
    values = {"sessions": total // 20, "finding": orjson.dumps(_FINDING).decode()}
    schema.migrate(client, to=1)
    for statement in _FILL:
        client.command(statement, values)
    began = time.perf_counter()
    schema.migrate(client)
    took = time.perf_counter() - began
    client.command(_FILL_LOOPS, values)
    ((stored, sessions),) = client.query("SELECT sum(spans), count() FROM sessions FINAL").result_rows
    print(f"{stored:,} spans in {sessions:,} sessions. The migration took {took:.1f} s.", flush=True)


@contextmanager
def connected(data: Path) -> Iterator[HTTPConnection]:
    with server(data=str(data)) as port, closing(HTTPConnection("127.0.0.1", port, _PATIENCE_SECONDS)) as one:
        yield one


def ask(connection: HTTPConnection, path: str, body: bytes | None = None) -> bytes:
    connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/x-protobuf"})
    answer = connection.getresponse()
    content = answer.read()
    if answer.status != 200:
        raise ConnectionError(f"{path} was answered with {answer.status}: {content[:200]!r}")
    return content


def export(connection: HTTPConnection, some: list[Span]) -> None:
    request = ExportTraceServiceRequest()
    request.resource_spans.add().scope_spans.add(spans=some)
    ask(connection, "/v1/traces", request.SerializeToString())


def measure(
    connection: HTTPConnection, path: str, note: str = "", before: Callable[[], None] = lambda: None
) -> None:
    times = []
    for _ in range(_TIMES):
        before()
        began = time.perf_counter()
        size = len(ask(connection, path))
        times.append((time.perf_counter() - began) * 1000)
    figures = (times[0], statistics.median(times), max(times), size / 1024)
    print(f"{path + note:<56}" + "".join(f"{figure:>9,.0f}" for figure in figures), flush=True)


def long_session(steps: int) -> list[Span]:
    every = spans(steps + 2 * _TIMES * len(_LONG), lambda lap: min(lap, steps // 4) + 1)
    made = [as_protobuf(step, b"l" * 16, place) for place, step in enumerate(every)]
    for span in made:
        span.attributes.add(key="gen_ai.conversation.id").value.string_value = "long"
    return made


def wait_until_examined(connection: HTTPConnection, steps: int) -> None:
    began = time.perf_counter()
    while len(orjson.loads(ask(connection, "/api/v1/postmortems/long"))["steps"]) < steps:
        if time.perf_counter() > began + _PATIENCE_SECONDS:
            raise TimeoutError("the long session was never examined")
        time.sleep(1)
    print(
        f"Its post-mortem had all {steps:,} steps {time.perf_counter() - began:.1f} s after its last export."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--spans", type=int, default=10_000_000)
    parser.add_argument("--steps", type=int, default=10_000)
    options = parser.parse_args()
    prepare()
    made = long_session(options.steps)
    sent, later = made[: options.steps], made[options.steps :]
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder)
        filler = multiprocessing.get_context("spawn").Process(target=fill, args=(data, options.spans))
        filler.start()
        filler.join()
        if filler.exitcode:
            sys.exit("The store could not be filled.")
        with connected(data) as connection:
            for start in range(0, len(sent), _SPANS_AN_EXPORT):
                export(connection, sent[start : start + _SPANS_AN_EXPORT])
            wait_until_examined(connection, options.steps)
        with connected(data) as connection:

            def grow() -> None:
                export(connection, [later.pop(0), later.pop(0)])

            print(f"{'ms':<56}{'first':>9}{'median':>9}{'worst':>9}{'KiB':>9}")
            for path in (*_LONG, *_LISTS):
                measure(connection, path)
            measure(connection, f"/session/fold?id=long&step={options.steps}")
            cursor = orjson.loads(ask(connection, "/api/v1/sessions?limit=5000"))[-1]["cursor"]
            measure(connection, f"/api/v1/sessions?before={cursor}")
            for path in _LONG:
                measure(connection, path, ", growing", grow)
            measure(connection, _LISTS[0], ", during a replay")


if __name__ == "__main__":
    main()
