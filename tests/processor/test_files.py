import gzip
import json

import pytest
from google.protobuf.json_format import MessageToJson

from loopstop_processor.errors import BadTrace, TooLarge
from loopstop_processor.otlp.compression import inflate
from loopstop_processor.otlp.files import read_file
from tests.traces import Agent, document, protobuf, request

SPANS = Agent(name="données").prompt("Go.").loop(2).spans
HALVES = [json.dumps(document(half), ensure_ascii=False) for half in (SPANS[:2], SPANS[2:])]
LINES = "\n".join(HALVES) + "\n"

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
        (b"[" * 100_000, "nested too deeply"),
        (FORMS["gzip"][:-10], "cut short"),
        (FORMS["protobuf"][:-10], "cut short"),
    ],
    ids=range(11),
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
