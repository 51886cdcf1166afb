"""Empty databases for the storage tests.

Over HTTP they are on the server that TEST_CLICKHOUSE names, such as http://user:password@host:8123, and else
behind `clickhouse_front.py`. Each has a new name that begins with loopstop_test_, and is dropped afterwards.
"""

import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

from loopstop_processor.store.database import Database
from tests.clickhouse_front import CREDENTIALS
from tests.processes import ROOT, free_port


@contextmanager
def source(kind, folders):
    if kind == "embedded":
        yield contextmanager(lambda: (yield Database(folders.mktemp("a folder's name"))))
    elif server := os.environ.get("TEST_CLICKHOUSE"):
        yield lambda: _on(server, folders)
    else:
        with _front(folders.mktemp("front")) as server:
            yield lambda: _on(server, folders)


@contextmanager
def _on(server, folders):
    name = f"loopstop_test_{secrets.token_hex(6)}"
    database = Database(folders.getbasetemp(), urlsplit(server)._replace(path=f"/{name}").geturl())
    try:
        # On a busy machine this takes longer than `Clients` waits.
        for client in database.open():
            client.close()
        yield database
    finally:
        with database.create() as client:
            client.command(f"DROP DATABASE {name}")


@contextmanager
def _front(folder):
    port = free_port()
    command = [sys.executable, "-m", "tests.clickhouse_front", folder, str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
        try:
            assert process.stdout.readline()
            yield f"http://{CREDENTIALS}@127.0.0.1:{port}"
        finally:
            process.kill()
