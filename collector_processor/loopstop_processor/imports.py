"""Taking in history. It goes round the pipeline, so it reaches no order, breaker, budget or notice."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from pydantic import BaseModel, Field

from loopstop_detection import replay
from loopstop_detection.dialects import read_step
from loopstop_detection.findings import Finding
from loopstop_detection.policy import Policy
from loopstop_detection.report import each_once
from loopstop_detection.step import Step
from loopstop_processor.errors import Unavailable
from loopstop_processor.otlp.batch import Batch, Received
from loopstop_processor.right_of_way import right_of_way
from loopstop_processor.store.reader import Reader
from loopstop_processor.store.rows import Rows
from loopstop_processor.store.steps import steps_in
from loopstop_processor.store.writer import Writer


class Imported(BaseModel):
    added: int = Field(description="Spans that are new to the store.")
    known: int = Field(description="Spans that it had already.")
    rejected: int = Field(description="Spans that are invalid.")


class Importer:
    def __init__(self, reader: Reader, writer: Writer) -> None:
        self._reader = reader
        self._writer = writer
        # Or two imports of one file would each find its spans to be new.
        self._one_at_a_time = threading.Lock()

    def take(self, batch: Batch, policy: Policy, session: str | None, judge: bool | None) -> Imported:
        """Store the spans that are new, with what the policy finds. Returns when they are stored.

        `session` says whose they all are. With `judge` as None, the sessions that gain a span are judged.
        """
        received = {(one.span.trace_id, one.span.span_id): one for one in batch.spans}
        steps = replay.distinct(_steps(received.values()))
        groups = replay.by_session(steps) if session is None else {session: steps}
        with self._one_at_a_time:
            traces = {step.trace_id for step in steps}
            stands_for, stored = self._reader.holdings([*groups, *traces])
            sessions: dict[str, list[Step]] = {}
            for name, own in groups.items():
                sessions.setdefault(stands_for[name], []).extend(own)
            earlier = {*stored.values()}
            rows = Rows()
            for name, own in sessions.items():
                new = [step for step in own if (step.trace_id, step.span_id) not in stored]
                for step in new:
                    right_of_way.give_way()
                    rows.add_span(name, received[step.trace_id, step.span_id], step)
                adopted = {step.trace_id for step in new if stands_for[step.trace_id] == step.trace_id}
                for trace_id in (adopted := adopted - sessions.keys()):
                    rows.add_alias(trace_id, name)
                    stands_for[trace_id] = name
                if own and (bool(new) if judge is None else judge):
                    for finding in self._new_findings(name, own, earlier & {name, *adopted}, policy):
                        rows.add_finding(name, finding)
            self._store(rows)
        return Imported(added=len(rows.spans), known=len(steps) - len(rows.spans), rejected=batch.rejected)

    def _new_findings(
        self, name: str, steps: list[Step], stored_as: set[str], policy: Policy
    ) -> list[Finding]:
        before, on_record = list[Step](), set[str]()
        for session in map(self._reader.names, stored_as):
            before += steps_in(self._reader.stored_spans(session.every))
            on_record |= {finding.id for finding in self._reader.findings(session)}
        report = replay.report(name, before + steps, policy, _Yielding())
        # Nobody acted on these. What an agent recorded itself comes first, and stays as it is.
        observed = [finding.model_copy(update={"mode": "observe"}) for finding in report.findings]
        return [one for one in each_once(report.live_findings + observed) if one.id not in on_record]

    def _store(self, rows: Rows) -> None:
        if rows.spans or rows.findings:
            outcome: Future[Unavailable | None] = Future()
            self._writer.write(rows, outcome.set_result)
            if failure := outcome.result():
                raise Unavailable(str(failure))


class _Yielding:
    """A witness that has the engine stand aside for orders between two steps."""

    def saw(self, *_: object, **__: object) -> None:
        right_of_way.give_way()

    saw_tokens = saw


def _steps(spans: Iterable[Received]) -> Iterator[Step]:
    for received in spans:
        right_of_way.give_way()
        yield read_step(received.span)
