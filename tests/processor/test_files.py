import gzip
import importlib
import json
import sys
import zlib
from contextlib import suppress

import pytest
from google.protobuf.json_format import MessageToJson
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData

from loopstop_processor.errors import BadTrace, NoTrace, TooLarge
from loopstop_processor.otlp.compression import inflate
from loopstop_processor.otlp.files import read_file
from tests.traces import Agent, document, protobuf, request

SPANS = Agent(name="données").prompt("Go.").loop(2).spans
HALVES = [json.dumps(document(half), ensure_ascii=False) for half in (SPANS[:2], SPANS[2:])]
LINES = "\n".join(HALVES) + "\n"

PARTS = [protobuf(SPANS[:2]), protobuf(SPANS[2:])]
RECORD = {"time_unix_nano": 10**18, "body": {"string_value": "hello"}, "trace_id": b"\xff" * 16}
LOGS = LogsData(resource_logs=[{"scope_logs": [{"log_records": [RECORD]}]}])
# Read as a span, its name and description are a valid trace id and span id.
METRIC = {"name": "sixteen.letters.", "description": "is eight", "sum": {"data_points": [{"as_int": 1}]}}
METRICS = MetricsData(resource_metrics=[{"scope_metrics": [{"metrics": [METRIC]}]}])
zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


def framed(messages):
    return b"".join(len(message).to_bytes(4, "big") + message for message in messages)


FORMS = {
    "protobuf": protobuf(SPANS),
    "protobuf requests end to end": protobuf(SPANS[:2]) + protobuf(SPANS[2:]),
    "gzip": gzip.compress(protobuf(SPANS)),
    "gzip in two members": b"".join(gzip.compress(half.encode()) for half in HALVES),
    "indented JSON": json.dumps(document(SPANS), indent=2).encode(),
    "base64 ids and enums by name": MessageToJson(request(SPANS)).encode(),
    "snake case": MessageToJson(request(SPANS), preserving_proto_field_name=True).encode(),
    "array": f"[{','.join(HALVES)}]".encode(),
    "lines": LINES.encode(),
    "blank lines and CRLF": ("\n" + LINES.replace("\n", "\r\n\r\n")).encode(),
    "BOM": LINES.encode("utf-8-sig"),
    "UTF-16": LINES.encode("utf-16"),
    "UTF-16 with no BOM": ("\n" + LINES).encode("utf-16-le"),
    "lines of three signals": f"{MessageToJson(LOGS, indent=None)}\n{LINES}{MessageToJson(METRICS)}".encode(),
    "frames": framed(PARTS),
    "frames of three signals": framed([LOGS.SerializeToString(), *PARTS, METRICS.SerializeToString(), b""]),
    "frames of zstd": framed(map(zstd.compress, PARTS)),
    "frames of JSON in zstd": framed(zstd.compress(half.encode()) for half in HALVES),
    "frames in zstd": zstd.compress(framed(PARTS[:1])) + zstd.compress(framed(PARTS[1:])),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        warnings = []
        (tmp_path / "trace").write_bytes(content)
        return [
            received.original for received in read_file(tmp_path / "trace", warnings.append).spans
        ], warnings

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_spans(read, form):
    assert read(FORMS[form]) == (SPANS, [])


def test_a_cut_off_end_gives_the_rest_and_a_warning(read):
    assert read(LINES.encode()[:-40]) == (SPANS[:2], ["line 2 is cut short; the lines before it were read"])
    spans, (warning,) = read(FORMS["protobuf requests end to end"][:-40])
    assert spans == SPANS[:2]
    assert "cut short" in warning


@pytest.mark.parametrize("form", FORMS)
def test_a_cut_anywhere_gives_the_first_spans_or_says_why_not(read, form):
    for length in range(0, len(FORMS[form]), 23):
        with suppress(BadTrace):
            spans, warnings = read(FORMS[form][:length])
            assert spans in (SPANS[:2], SPANS)
            assert all("cut short" in warning for warning in warnings)


@pytest.mark.parametrize("form", ["array", "frames", "frames of zstd", "UTF-16"])
def test_other_forms_that_are_cut_off_give_their_whole_requests_too(read, form):
    spans, (warning,) = read(FORMS[form][:-41])
    assert (spans, "cut short" in warning) == (SPANS[:2], True)


def test_a_gzip_that_is_cut_off_gives_its_whole_lines(read):
    def unfinished(text):
        packer = zlib.compressobj(wbits=31)
        return packer.compress(text.encode()) + packer.flush(zlib.Z_SYNC_FLUSH)

    spans, (warning,) = read(unfinished(LINES[:-40]))
    assert (spans, warning.startswith("line 2 is cut short")) == (SPANS[:2], True)
    assert read(unfinished(LINES)) == (SPANS, ["its compressed data is cut short; what came before was read"])


def test_a_file_of_another_kind_is_told_from_a_damaged_trace(read):
    for stray in (b"[![build](badge.svg)]\n# Notes\n", b"[tool]\nx = 1\n", b"{}", LOGS.SerializeToString()):
        with pytest.raises(NoTrace):
            read(stray)
    for damaged in (HALVES[0][:-5].encode(), PARTS[0][:-5], framed(PARTS)[:50], FORMS["gzip"][:30]):
        with pytest.raises(BadTrace) as refusal:
            read(damaged)
        assert refusal.type is BadTrace


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it has no spans"),
        (b"# Notes\n", "neither protobuf nor JSON"),
        (b"\n\nsome text", "neither protobuf nor JSON"),
        (b"\x89PNG\r\n\x1a\n\x00", "neither protobuf nor JSON"),
        (b'{"name": "app"}', "it has name and no resourceSpans"),
        (b"[1, 2]", "an OTLP trace request is an object"),
        (b'{"resourceSpans": 3}', "resourceSpans is not a JSON array"),
        (f"{HALVES[0]}\n{{oops\n{HALVES[1]}".encode(), "line 2 column 2"),
        (f"{HALVES[0]}\n{HALVES[1][:-1]},}}".encode(), "not valid JSON.*line 2"),
        (b"[" * 100_000, "nested too deeply"),
        (FORMS["gzip"][:-10], "cut short"),
        (FORMS["protobuf"][:-10], "cut short"),
    ],
    ids=range(12),
)
def test_a_file_that_is_no_trace_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(BadTrace, match=cause):
        read(content)


def test_a_bad_span_and_a_lone_surrogate_cost_only_themselves(read):
    made = document(SPANS)
    spans = made["resourceSpans"][0]["scopeSpans"][0]["spans"]
    spans[0]["traceId"] = "1234"
    spans[1]["startTimeUnixNano"] = "yesterday"
    spans[2]["name"] = "cut \ud83d"
    kept, (warning,) = read(json.dumps(made).encode())
    assert [span.name for span in kept] == ["cut \ufffd", SPANS[3].name]
    assert warning.startswith("2 span(s) left out")


def test_inflating_stops_at_the_limit():
    bomb = gzip.compress(bytes(2 << 20))
    assert len(inflate(bomb, 2 << 20)) == 2 << 20
    with pytest.raises(TooLarge):
        inflate(bomb, (2 << 20) - 1)
