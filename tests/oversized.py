"""Requests that are small on the wire and would be huge in memory."""

import json
import re
import threading
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

from loopstop_processor.otlp.wire import field
from tests.traces import Agent, document

MIB = 1 << 20
_SPAN = Agent().loop(1).spans[1]


@contextmanager
def memory_cap(process, growth):
    """Kills the process past its cap, as a container would. An rlimit would count untouched pages too."""

    def resident(name):
        with suppress(OSError, AttributeError):
            return int(re.search(rf"{name}:\s+(\d+)", (folder / "status").read_text()).group(1)) << 10
        return 0

    def watch():
        while peaks[-1] <= cap and not over.is_set():
            over.wait(0.01)
            peaks.append(resident("VmHWM"))
        if peaks[-1] > cap:
            process.kill()

    folder, over, peaks = Path(f"/proc/{process.pid}"), threading.Event(), [0]
    # The kernel's record of the peak starts afresh.
    (folder / "clear_refs").write_text("5")
    cap = resident("VmRSS") + growth
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
        print(f"It grew by {(max(peaks) - cap + growth) >> 20} MiB at its peak.")
        assert 0 < max(peaks) <= cap


def in_request(spans, resource=b""):
    """`spans` holds fields of a ScopeSpans."""
    return field(0x0A, field(0x0A, resource) + field(0x12, spans))


def span_with(fields):
    return in_request(field(0x12, _SPAN.SerializeToString() + fields))


def attribute(value, key=b"key"):
    return field(0x0A, key) + field(0x12, value)


def json_with(spans=b"", attributes=b""):
    """Each holds items that end in a comma."""
    span = json.dumps(document([_SPAN])["resourceSpans"][0]["scopeSpans"][0]["spans"][0]).encode()
    span = span.replace(b'"attributes": [', b'"attributes": [' + attributes)
    return b'{"resourceSpans": [{"scopeSpans": [{"spans": [%b%b]}]}]}' % (spans, span)


def zeros_in_gzip(mebibytes):
    packer = zlib.compressobj(wbits=31)
    return (packer.compress(bytes(16 * MIB)) + packer.flush()) * (mebibytes // 16)


def _small_spans(count):
    return b"".join(
        field(0x12, field(0x0A, b"t" * 16) + field(0x12, (n + 1).to_bytes(8))) for n in range(count)
    )


VALUES = "spans, attributes and other values"
# Each is made when it is needed, and goes with the words of its refusal.
PROTOBUF = {
    "millions of empty spans": (lambda: in_request(b"\x12\0" * 30_000_000), VALUES),
    "millions of empty attributes": (lambda: span_with(b"\x4a\0" * 30_000_000), VALUES),
    "millions of links, with padded tags": (lambda: span_with(b"\xea\0\0" * 20_000_000), VALUES),
    "millions of links after a group": (lambda: span_with(b"\xfb\1\xfc\1" + b"\x6a\0" * 30_000_000), VALUES),
    "an array of millions": (
        lambda: span_with(field(0x4A, attribute(field(0x2A, b"\x0a\0" * 30_000_000)))),
        VALUES,
    ),
    "a million resources": (lambda: b"\x0a\0" * 1_000_000, "spans"),
    "a large resource for each of many scopes": (
        lambda: field(
            0x0A, field(0x0A, field(0x0A, attribute(field(0x0A, b"x" * MIB)))) + b"\x12\0" * 50_000
        ),
        "resources and scopes",
    ),
}
JSON = {
    "millions of empty spans": (lambda: json_with(spans=b"{}," * 20_000_000), VALUES),
    "millions of empty attributes": (lambda: json_with(attributes=b"{}," * 20_000_000), VALUES),
    "a million empty spans": (lambda: json_with(spans=b"{}," * 1_000_000), "spans"),
    "a million levels": (
        lambda: json_with(attributes=b"[" * 10**6 + b"]" * 10**6 + b","),
        "nested too deeply",
    ),
}
# A file may hold these.
ONLY_IN_A_REQUEST = {
    "one span too many": (lambda: in_request(_small_spans(100_001)), "100,000 spans"),
    "a large resource for each of many spans": (
        lambda: in_request(_small_spans(10_000), field(0x0A, attribute(field(0x0A, b"x" * MIB)))),
        "resources and scopes",
    ),
}
