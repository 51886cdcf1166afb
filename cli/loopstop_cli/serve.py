"""`loopstop serve`."""

import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from loopstop_cli.terminal import SERVER_MODULES, Failure, PolicyOption, require_server_extra


def serve(
    host: Annotated[str, typer.Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The dashboard, OTLP/HTTP and the API. 0 picks one.")
    ] = 4318,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="OTLP/gRPC. 0 picks one.")] = 4317,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to keep data. [default: your data folder]")
    ] = None,
    clickhouse: Annotated[
        str | None,
        typer.Option(metavar="DSN", envvar="LOOPSTOP_CLICKHOUSE", help="A server to use for spans."),
    ] = None,
    nats: Annotated[
        str | None,
        typer.Option(
            metavar="URL[,URL]", envvar="LOOPSTOP_NATS", help="Be one node of a cluster on this NATS."
        ),
    ] = None,
    policy: PolicyOption = "default",
    retention: Annotated[
        str | None,
        typer.Option(
            metavar="DAYS",
            envvar="LOOPSTOP_RETENTION",
            help="How long to keep spans: 30d, say, or forever. [default: as last set, or forever]",
        ),
    ] = None,
) -> None:
    """Take OTLP traces, find loops across processes, and push kill orders."""
    require_server_extra("serve", [name for name in SERVER_MODULES if not (clickhouse and name == "chdb")])
    if nats:
        require_server_extra("serve --nats", ["nats"])
        if not clickhouse:
            raise Failure("--nats needs --clickhouse, since all nodes keep their spans in one store")
    if port and port == grpc_port:
        raise Failure(f"--port and --grpc-port cannot both be {port}")

    from loopstop_api import server
    from loopstop_api.tokens import Tokens
    from loopstop_api.webhooks import WebhookSettings
    from loopstop_processor.data_folder import default_folder
    from loopstop_processor.errors import CannotStart
    from loopstop_processor.upkeep.retention import Retention

    try:
        kept = None if retention is None else Retention.parse(retention)
    except ValueError as error:
        raise Failure(f"--retention {error}") from None

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("loopstop").setLevel(logging.INFO)
    # The driver logs, with a traceback, the same failures that it raises and we report.
    logging.getLogger("clickhouse_connect").setLevel(logging.CRITICAL)
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    folder = (data or default_folder()).absolute()

    def announce(listening: server.Listening) -> None:
        print(
            f"Loopstop is listening on {listening.url} (the dashboard, OTLP/HTTP and the API)\n"
            f"  OTLP/gRPC  {listening.grpc_address}\n"
            f"  Spans      {listening.store}\n"
            f"  Orders     {folder}\n"
            f"  Policy     {listening.policy}",
            flush=True,
        )

    try:
        tokens, webhooks = Tokens.from_environment(os.environ), WebhookSettings.from_environment(os.environ)
        server.serve(
            server.ServerSettings(
                host, port, grpc_port, folder, clickhouse, policy, tokens, webhooks, kept, nats
            ),
            announce,
        )
    except CannotStart as error:
        raise Failure(str(error)) from None
