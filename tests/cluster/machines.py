"""Three NATS nodes, a ClickHouse and some Loopstop nodes, each a process on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

from loopstop_processor.cluster.connection import Connection
from loopstop_processor.cluster.partitions import STREAM
from tests.clickhouse_front import CREDENTIALS
from tests.processes import ROOT, Server, eventually


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class Nats:
    """Its nodes are named n0, n1 and n2."""

    def __init__(self, folder, size=3, settings=""):
        self.folder, self.processes = folder, {}
        ports = free_ports(2 * size)
        self.urls = [f"nats://127.0.0.1:{port}" for port in ports[:size]]
        routes = json.dumps([f"nats://127.0.0.1:{port}" for port in ports[size:]])
        for n in range(size):
            peers = f'cluster {{ name: tests, listen: "127.0.0.1:{ports[size + n]}", routes: {routes} }}'
            (folder / f"n{n}.conf").write_text(
                f'server_name: n{n}\nlisten: "127.0.0.1:{ports[n]}"\n{settings}\n'
                f'jetstream {{ store_dir: "{folder}/n{n}" }}\n{peers if size > 1 else ""}\n'
            )
            self.start(f"n{n}")

    def start(self, name):
        program = shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "these tests need nats-server"
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen([program, "-c", self.folder / f"{name}.conf"], stderr=log)

    def kill(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def connect(self):
        return closing(Connection(self.urls, "tests"))

    def stream(self, name):
        """A bucket's stream is KV_ and its name."""
        with self.connect() as connection:
            return connection.set_up(lambda: connection.jetstream.stream_info(name))

    def leader(self, stream):
        return self.stream(stream).cluster.leader

    def close(self):
        for name in self.processes:
            self.kill(name)


class ClickHouse:
    def __init__(self, folder):
        self.folder, (self.port,) = folder, free_ports(1)
        self.dsn = f"http://{CREDENTIALS}@127.0.0.1:{self.port}/traces"
        self.start()

    def start(self):
        command = [sys.executable, "-m", "tests.clickhouse_front", self.folder, str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT)
        assert self.process.stdout.readline()

    def close(self):
        self.process.kill()
        self.process.communicate()


class Cluster:
    """`nodes` are `Server`s. Unless a policy is given, one test's kills open no breaker for the next."""

    def __init__(self, folder, nodes=2, policy='breaker.kills = "off"', env=None):
        self.folder, self.env, self.nodes = folder, env, []
        self.policy = folder / "policy.toml"
        self.policy.write_text(policy)
        with ExitStack() as stack:
            self.nats = stack.enter_context(closing(Nats(folder)))
            self.clickhouse = stack.enter_context(closing(ClickHouse(folder)))
            self.connection = stack.enter_context(self.nats.connect())
            stack.callback(self._stop_nodes)
            with ThreadPoolExecutor() as threads:
                list(threads.map(Server.start, [self._new_node() for _ in range(nodes)]))
            self.await_shares()
            self._stack = stack.pop_all()

    def add_node(self, *options):
        return self._new_node(*options).start()

    def await_shares(self, *nodes):
        """Until these, or all that run, share the partitions evenly."""

        def are_even():
            sharing = nodes or self.running()
            held = [figure(node, "partitions_held") for node in sharing]
            return not held or (sum(held) == figure(sharing[0], "partitions") and max(held) - min(held) <= 1)

        eventually(are_even)

    def await_stored(self):
        """Until every span that was accepted has been stored."""
        stream = partial(self.connection.set_up, lambda: self.connection.jetstream.stream_info(STREAM))
        eventually(lambda: not stream().state.messages)

    def running(self):
        return [node for node in self.nodes if hasattr(node, "process") and node.process.poll() is None]

    def close(self):
        self._stack.close()

    def _new_node(self, *options):
        folder = self.folder / f"node{len(self.nodes)}"
        folder.mkdir()
        shared = ("--nats", ",".join(self.nats.urls), "--clickhouse", self.clickhouse.dsn)
        self.nodes.append(Server(folder, *shared, "--policy", self.policy, *options, env=self.env))
        return self.nodes[-1]

    def _stop_nodes(self):
        running = self.running()
        try:
            for node in running:
                node.process.send_signal(signal.SIGCONT)
            with ThreadPoolExecutor() as threads:
                assert not any(list(threads.map(Server.stop, running)))
        finally:
            for node in running:
                node.process.kill()


def figure(node, name):
    """One of its metrics."""
    lines = node.call("GET", "/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"loopstop_{name} "))
