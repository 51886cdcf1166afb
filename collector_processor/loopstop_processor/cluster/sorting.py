"""Which partition each span goes to.

A session that has an id lives in that id's partition. A conversation that has none lives where its opening
message says, since each of its requests repeats that, whichever trace it is in and whichever node takes it.
But a node may see only part of a trace. So such spans go by way of their trace's partition, whose holder
sends them all the same way, and is told when any node learns the trace's session.
"""

from loopstop_detection.dialects import read_step
from loopstop_detection.identity import SessionIndex
from loopstop_detection.recent import Recent
from loopstop_detection.step import CALLS, MODEL, Step
from loopstop_processor.cluster.parcels import Addressed, Parcels
from loopstop_processor.cluster.partitions import Partitions
from loopstop_processor.otlp.batch import Received
from loopstop_processor.recall.past import key_of
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.seen import Seen

TRACES = 200_000


class Sorter:
    """For one thread."""

    def __init__(self, partitions: Partitions) -> None:
        self._partitions = partitions
        self._aliases: list[tuple[str, str]] = []
        self._index = SessionIndex(TRACES, lambda *pair: self._aliases.append(pair))
        self._seen = Seen()
        self._homes: Recent[str, int] = Recent(TRACES)
        self._announced: Recent[str, None] = Recent(TRACES)

    def sort(self, spans: list[Received], token: str) -> Parcels:
        steps = [read_step(received.span) for received in right_of_way.giving_way(spans)]
        for step in right_of_way.giving_way(steps):
            if (step.stamp and step.session) or self._seen.first_time(key_of(step)):
                self._index.learn(step)
        parcels, of = Parcels(token), self._partitions.of
        for alias, session in self._aliases:
            if alias in self._homes and self._index.is_named(session):
                parcels[self._homes[alias]].names.append((alias, session))
        self._aliases.clear()
        for received, step in right_of_way.giving_way(zip(spans, steps, strict=True)):
            session = self._index.session_of(step)
            # Nothing else in its trace can say more.
            is_alone = step.kind is MODEL and not step.parent_id
            if step.session or self._index.is_named(session):
                parcels[of(session)].spans.append(Addressed(received, "" if step.session else session, 0))
                if not is_alone and step.trace_id not in self._announced:
                    self._announced[step.trace_id] = None
                    parcels[of(step.trace_id)].names.append((step.trace_id, session))
            else:
                home = self._home(session, step)
                parcels[home if is_alone else of(step.trace_id)].spans.append(Addressed(received, "", home))
        return parcels

    def take_back(self, parcels: Parcels) -> None:
        """These may not have arrived, so their names are to be announced again."""
        for parcel in parcels.values():
            for trace, _ in parcel.names:
                self._announced.pop(trace, None)

    def _home(self, session: str, step: Step) -> int:
        if (home := self._homes.get(session)) is None:
            opening = step.turn and step.turn.opening
            home = self._partitions.of(f"{step.service} {opening}" if opening else session)
        if step.kind in CALLS:
            self._homes[session] = home
        return home
