"""Ways to spoil one span. Each takes a span, and may return its bytes where protobuf would not write them."""

import json

from loopstop_detection import stamps
from loopstop_processor.otlp.wire import field
from tests.traces import put

YEAR_NS = 365 * 86_400 * 10**9
_TOKENS = ("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens", "gen_ai.usage.cache_read.input_tokens")
_CONTENT = ("gen_ai.output.messages", "gen_ai.tool.call.arguments", "gen_ai.tool.call.result")


def _remove(span, keys):
    for at in reversed(range(len(span.attributes))):
        if span.attributes[at].key in keys:
            del span.attributes[at]


def setting(keys, value):
    def spoil(span):
        _remove(span, keys)
        put(span, dict.fromkeys(keys, value))

    return spoil


def shifting(start_years, end_years):
    def spoil(span):
        span.start_time_unix_nano += start_years * YEAR_NS
        span.end_time_unix_nano += end_years * YEAR_NS

    return spoil


def dating(time_ns):
    def spoil(span):
        span.start_time_unix_nano = span.end_time_unix_nano = time_ns

    return spoil


def _wrong_types(span):
    for at, pair in enumerate(span.attributes):
        if pair.key not in ("gen_ai.operation.name", stamps.SESSION):
            inner = pair.value.array_value.values if at % 2 else pair.value.kvlist_value.values
            inner.add()


def _invalid_utf_8(span):
    _remove(span, _CONTENT[2:])
    pair = field(0x0A, _CONTENT[2].encode()) + field(0x12, field(0x0A, b"cut in a letter \xe2\x82"))
    return span.SerializeToString() + field(0x4A, pair) + field(0x2A, b"\xff\xfe")


def nested_protobuf(levels):
    def spoil(span):
        _remove(span, _CONTENT[1:2])
        value = field(0x0A, b"innermost")
        for _ in range(levels):
            value = field(0x2A, field(0x0A, value))
        return span.SerializeToString() + field(0x4A, field(0x0A, _CONTENT[1].encode()) + field(0x12, value))

    return spoil


def _nested_json(levels):
    def spoil(span):
        deep = "[" * levels + "]" * levels
        parts = f'{{"type": "tool_call", "name": "edit", "arguments": {deep}}}, {{"content": {deep}}}'
        setting(_CONTENT[:1], f'[{{"role": "assistant", "parts": [{parts}]}}]')(span)
        setting(_CONTENT[1:], deep)(span)

    return spoil


def _surrogates(span):
    parts = [{"type": "text", "content": "\ud83d"}, {"type": "tool_call", "id": "\udc00", "name": "\ud83d"}]
    setting(_CONTENT[:1], json.dumps([{"role": "assistant", "parts": parts}]))(span)
    setting(_CONTENT[1:], json.dumps({"\ud83d": "\ud83d"}))(span)


# These are stored.
POISONS = {
    "a lone surrogate in an attribute's JSON": _surrogates,
    "invalid UTF-8": _invalid_utf_8,
    "NaN tokens": setting(_TOKENS, float("nan")),
    "infinite tokens": setting(_TOKENS, float("inf")),
    "NaN in content": setting(_CONTENT[1:], '{"x": NaN, "y": -Infinity, "z": 1e999}'),
    "negative tokens": setting(_TOKENS, -5),
    "2**31 - 1 tokens": setting(_TOKENS, 2**31 - 1),
    "2**63 - 1 tokens": setting(_TOKENS, 2**63 - 1),
    "a huge sequence number": setting([stamps.SEQUENCE], 2**31 - 1),
    "a negative sequence number": setting([stamps.SEQUENCE], -1),
    "a huge depth": setting([stamps.DEPTH], 2**31 - 1),
    "a name of a megabyte": setting([stamps.AGENT, stamps.USER], "x" * 2**20),
    "wrong types": _wrong_types,
    "a clock years ahead": shifting(30, 30),
    "a clock years behind": shifting(-30, -30),
    "a start years behind": shifting(-30, 0),
    "an end years ahead": shifting(0, 30),
    "an end years before its start": shifting(0, -30),
    "no times": dating(0),
    "a time in seconds": dating(1_800_000_000),
    "the last time that can be stored": dating(2**63 - 1),
    "protobuf nested to the limit": nested_protobuf(47),
    **{f"JSON nested {levels} deep": _nested_json(levels) for levels in (300, 900, 1010, 100_000)},
}
# And these are rejected.
FATAL = {
    "a negative time": dating(2**64 - 1),
    "protobuf nested past the limit": nested_protobuf(48),
    "damaged protobuf": lambda span: span.SerializeToString() + b"\x4a\x7f",
}


def export(spans, at, spoil):
    """A request with these spans, of which the one at this place is spoiled."""
    bodies = [(place == at and spoil(span)) or span.SerializeToString() for place, span in enumerate(spans)]
    return field(0x0A, field(0x12, b"".join(field(0x12, body) for body in bodies)))
