"""Where the conversations with no id had got to when the server stopped."""

from loopstop_detection.step import Step
from loopstop_processor.store.extents import Extent
from loopstop_processor.store.reader import Reader
from loopstop_processor.store.steps import steps_in

MOST_OPEN_ENDS = Extent(spans=2000, size=64 << 20)
_MINUTES = 30
# A session that no span has named goes by the id of its first trace.
_LAST_MODEL_CALLS = """
    SELECT session_id, toUnixTimestamp64Nano(ended_at), span_id, size FROM spans
    WHERE received_at > now() - toIntervalMinute({minutes:UInt32}) AND kind = 'model'
        AND match(session_id, '^[0-9a-f]{32}$')
    ORDER BY received_at DESC, ended_at DESC LIMIT 1 BY session_id LIMIT {most:UInt32}
"""


def open_ends(reader: Reader) -> list[Step]:
    """The last model call of each, which its next request will continue. Raises Unavailable."""
    rows = reader.query(_LAST_MODEL_CALLS, {"minutes": _MINUTES, "most": MOST_OPEN_ENDS.spans})
    sessions = reader.resolve([row[0] for row in rows])
    last = {sessions[row[0]]: row for row in sorted(rows, key=lambda row: row[1])}
    room, chosen = MOST_OPEN_ENDS.size, {}
    for name, _, span_id, size in reversed(last.values()):
        if size <= room:
            room -= size
            chosen[name] = span_id
    stored = reader.some_spans(chosen, "span_id IN {ids:Array(String)}", ids=list(chosen.values()))
    last_calls = [span for span in stored if chosen[span.name] == span.span_id]
    return [step for step in steps_in(last_calls) if not step.session]
