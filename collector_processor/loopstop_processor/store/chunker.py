"""Moving large spans into chunks, of which only those that the store lacks are written."""

from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.store import chunks
from loopstop_processor.store.rows import BODY, CHUNK_IDS, RECEIVED_AT, SESSION, Row

_KNOWN_CHUNKS = 1_000_000
_DAY_MS = 86_400_000


class Chunker:
    """For the writer's thread, but for `deleted_until_ms`."""

    def __init__(self) -> None:
        # Chunks that were received by this time may be deleted, so no span can rely on them.
        self.deleted_until_ms = 0
        self._stored: set[int] = set()

    def move(self, spans: list[Row]) -> dict[int, Row]:
        """Replace large bodies by chunk ids. Returns the chunks that are not stored yet."""
        if len(self._stored) > _KNOWN_CHUNKS:
            self._stored.clear()
        new: dict[int, Row] = {}
        for row in spans:
            if len(row[BODY]) <= chunks.LARGEST_WHOLE_SPAN:
                continue
            right_of_way.give_way()
            session, at_ms = row[SESSION], row[RECEIVED_AT]
            row[CHUNK_IDS], contents = chunks.cut(row[BODY])
            row[BODY], era = b"", self._era(at_ms)
            for name, content in contents.items():
                if (key := hash((session, era, name))) not in self._stored:
                    new[key] = [session, name, content, at_ms]
        return new

    def note_stored(self, new: dict[int, Row]) -> None:
        self._stored.update(new)

    def _era(self, at_ms: int) -> int:
        """Spans share chunks within one era. Each day begins one, so that chunks can expire."""
        deleted_until_ms = self.deleted_until_ms
        return max(at_ms - at_ms % _DAY_MS, deleted_until_ms) if at_ms > deleted_until_ms else -at_ms
