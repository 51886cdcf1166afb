"""Wires the parts into one process, and takes them down in the opposite order."""

import asyncio
import errno
import os
import signal
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uvicorn

from loopstop._internal.addresses import is_loopback
from loopstop_api import (
    agent_routes,
    bulletin,
    control,
    monitoring,
    otlp_grpc,
    otlp_http,
    pages,
    policies,
    queries,
    quotas,
    transfers,
    upkeep,
)
from loopstop_api.app import create_app
from loopstop_api.crowd import crowd
from loopstop_api.push import HttpProtocol, Push
from loopstop_api.tokens import Tokens
from loopstop_api.tuning import collect_garbage_rarely, new_event_loop, raise_open_files_limit
from loopstop_api.webhooks import Webhooks, WebhookSettings
from loopstop_processor import data_folder
from loopstop_processor.control_file import ControlFile, check_schema
from loopstop_processor.errors import CannotStart
from loopstop_processor.history import History
from loopstop_processor.imports import Importer
from loopstop_processor.pipeline import Pipeline
from loopstop_processor.policy_file import PolicyFile
from loopstop_processor.recall import Recall
from loopstop_processor.store.clients import Clients
from loopstop_processor.store.database import Database
from loopstop_processor.store.reader import Reader
from loopstop_processor.store.writer import Writer
from loopstop_processor.switchboard import Switchboard
from loopstop_processor.upkeep.keeper import Holders
from loopstop_processor.upkeep.retention import Retention

_DRAIN_SECONDS = 10


@dataclass(frozen=True)
class ServerSettings:
    host: str
    port: int
    grpc_port: int
    data: Path
    clickhouse: str | None
    # A preset's name, or a file.
    policy: str
    tokens: Tokens
    webhooks: WebhookSettings
    # None leaves it as it was last set.
    retention: Retention | None = None
    # The URLs of NATS, if this is one node of several.
    nats: str | None = None


@dataclass(frozen=True)
class Listening:
    url: str
    grpc_address: str
    store: str
    policy: str


def serve(settings: ServerSettings, on_ready: Callable[[Listening], None]) -> None:
    """Serve until SIGINT or SIGTERM, then finish what was accepted. Raises CannotStart."""
    if not settings.tokens and not is_loopback(settings.host):
        raise CannotStart(
            f"on {settings.host}, other machines could read traces and stop agents: "
            "set LOOPSTOP_TOKEN to a secret, or listen on 127.0.0.1"
        )
    raise_open_files_limit()
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_serve(settings, on_ready))
    # All is stored and closed. An impatient second Ctrl-C has only the interpreter's exit left to spoil.
    signal.signal(signal.SIGINT, signal.SIG_IGN)


async def _serve(settings: ServerSettings, on_ready: Callable[[Listening], None]) -> None:
    # Set from the first moment and for every signal: the drain has a limit, and is never cut short.
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_bind(settings.host, settings.port, "--port"))
        crowd.listener = listener.fileno()
        # gRPC reports a taken port with lines of its own and no cause, so the port is tried here first.
        _bind(settings.host, settings.grpc_port, "--grpc-port").close()
        stack.enter_context(data_folder.held(settings.data))
        # If either store is from a newer Loopstop, neither is written to.
        check_schema(settings.data / data_folder.CONTROL_FILE)
        database = Database(settings.data / data_folder.ENGINE, settings.clickhouse)
        clients = stack.enter_context(closing(Clients(database)))
        stack.enter_context(data_folder.scratch(settings.data))
        switchboard: Callable[[ControlFile], Switchboard] = Switchboard
        new_pipeline: Callable[..., Pipeline] = Pipeline
        if settings.nats:
            from loopstop_processor.cluster.node import Node
            from loopstop_processor.cluster.partitions import QueueSettings
            from loopstop_processor.cluster.switchboard import SharedSwitchboard
            from loopstop_processor.cluster.worker import Worker

            queue = QueueSettings.from_environment(os.environ)
            node = stack.enter_context(closing(Node(settings.nats)))
            switchboard = partial(SharedSwitchboard, node)
            new_pipeline = partial(Worker, node, queue)

        address = _bracketed(listener.getsockname()[0])
        url = f"http://{address}:{listener.getsockname()[1]}"
        webhooks = stack.enter_context(closing(Webhooks(settings.webhooks)))
        notices = bulletin.Bulletin(settings.webhooks.public_url or url, webhooks.send)
        control_file = stack.enter_context(closing(ControlFile(settings.data / data_folder.CONTROL_FILE)))
        board = stack.enter_context(closing(switchboard(control_file)))
        orders, policy_book = board.orders, board.policy_book
        notices.follow(board, lambda change: policies.notice(change, notices.url))
        policy_file = stack.enter_context(closing(PolicyFile(settings.policy, policy_book)))
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, policy_file.reload)
        reader, writer = Reader(clients), stack.enter_context(closing(Writer(clients)))
        recall = stack.enter_context(closing(Recall(Reader(clients, recalling=True))))
        pipeline = stack.enter_context(
            closing(
                new_pipeline(
                    policy_book.policy, orders, writer, notices.found, recall, counting=board.counting
                )
            )
        )
        lookout = board.lookout(pipeline)
        history = stack.enter_context(
            closing(History(reader, writer, lambda: pipeline.policy, lookout.tensions))
        )
        control_threads = stack.enter_context(ThreadPoolExecutor(4, "loopstop-control"))
        push = Push(orders)
        policies.spread(policy_book, pipeline, push)
        policy_file.watch()
        pipeline.on_take_over = history.take_over

        grpc_server = otlp_grpc.create_server(pipeline, settings.tokens)
        try:
            grpc_port = grpc_server.add_insecure_port(f"{address}:{settings.grpc_port}")
        except RuntimeError:
            raise CannotStart(f"cannot listen for gRPC on {address}:{settings.grpc_port}") from None
        await grpc_server.start()
        stack.push_async_callback(grpc_server.stop, _DRAIN_SECONDS)

        # Only now, since a server that cannot start must delete nothing.
        holders = Holders(clients, writer, pipeline, history, orders, notices.forget)
        keeper = stack.enter_context(closing(board.keeper(holders, settings.retention)))
        routers = (
            otlp_http.routes(pipeline),
            control.routes(orders, lookout, control_threads),
            agent_routes.routes(orders, lookout, push, control_threads),
            quotas.routes(board.quotas),
            transfers.routes(reader, Importer(reader, writer), orders, pipeline),
            policies.routes(policy_book, pipeline.roster, control_threads),
            upkeep.routes(keeper, clients, control_file, stopping),
            bulletin.routes(notices),
            monitoring.routes(orders, pipeline, push, writer, policy_book, control_threads),
            queries.routes(reader, history, orders, pipeline),
            pages.routes(orders, lookout, history, notices),
        )
        config = uvicorn.Config(
            create_app(routers, settings.tokens, orders),
            http=HttpProtocol,
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
            # Longer than a sender's pause between batches, which would otherwise race the close.
            timeout_keep_alive=75,
        )
        listening = Listening(url, f"{address}:{grpc_port}", str(database), str(policy_book))
        http_server = _HttpServer(config, lambda: on_ready(listening), stopping)
        draining = asyncio.create_task(stopping.wait())
        # Push streams never end by themselves, and would hold the drain open.
        draining.add_done_callback(lambda _: push.close())
        draining.add_done_callback(lambda _: writer.drain())
        stack.callback(asyncio.create_task(collect_garbage_rarely()).cancel)
        await http_server.serve([listener])


class _HttpServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_ready: Callable[[], None], stopping: asyncio.Event):
        super().__init__(config)
        self._on_ready = on_ready
        self._stopping = stopping

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._stopping.is_set()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # Uvicorn's own raises the signal again when it is done, before the store has been closed.
        yield


def _bind(host: str, port: int, flag: str) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise CannotStart(
                f"port {port} on {host} is in use; free it, or choose another with {flag}"
            ) from None
        raise CannotStart(f"cannot listen on {host} port {port}: {error.strerror}") from None
    # Connections inherit this. Without it, a small answer or a pushed order can sit for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
