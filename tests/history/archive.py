"""History over the embedded engine, in this process."""

from concurrent.futures import Future

from loopstop_detection.dialects import read_step
from loopstop_processor.history import History, SessionQuery
from loopstop_processor.otlp.batch import from_protobuf
from loopstop_processor.store.clients import Clients
from loopstop_processor.store.reader import Reader
from loopstop_processor.store.rows import Rows
from loopstop_processor.store.writer import Writer
from tests import traces


class Archive:
    def __init__(self, database):
        self.database, self.clients, self.policy = database, Clients(database), traces.DEFAULT
        self.client = self.clients.for_reading()
        self.reader, self.writer = Reader(self.clients), Writer(self.clients)
        self.start()

    def start(self):
        self.history = History(self.reader, self.writer, lambda: self.policy, lambda _: {})

    def close(self):
        self.history.close()
        self.writer.close()
        self.clients.close()

    def store(self, name, spans, service="test", version=None, aliases=(), days_ago=0):
        """Under this name, with what a server would have found in them."""
        request, rows, stored = traces.request(spans, service), Rows(), Future()
        traces.put(request.resource_spans[0].resource, {"service.version": version})
        rows.received_ms -= days_ago * 86_400_000
        for received in from_protobuf(request.SerializeToString()).spans:
            rows.add_span(name, received, read_step(received.span))
        for report in traces.reports(spans):
            for finding in report.findings:
                rows.add_finding(name, finding)
        for alias in aliases:
            rows.add_alias(alias, name)
        self.writer.write(rows, stored.set_result)
        assert stored.result(60) is None

    def sessions(self, **filters):
        return self.history.sessions(SessionQuery(**filters)).sessions

    def ids(self, **filters):
        return [one.session_id for one in self.sessions(**filters)]

    def loops(self, service, since_seconds=None):
        return self.history.loops(since_seconds, service)


def looping(name, times=8, days_ago=0):
    """Each lap takes 110 tokens, and all but the first are waste."""
    return traces.Agent(name).wait(-86_400 * days_ago).prompt("Go.").loop(times, tokens=100)


def working(name, times=2):
    agent = traces.Agent(name).prompt("Go.")
    for page in range(times):
        agent.step("read_file", {"path": f"{page}.txt"}, f"This is chapter {page}.", tokens=100)
    return agent
