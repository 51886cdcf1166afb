import signal
import socket
import subprocess
import time

import pytest

from tests.processes import complaint, loopstop, python


def serve(data, *options):
    return loopstop("serve", "--port", 0, "--grpc-port", 0, "--data", data, *options)


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_in_use_is_named(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        message = complaint(serve(tmp_path, flag, port))
    assert message.endswith(f"port {port} on 127.0.0.1 is in use; free it, or choose another with {flag}")


def test_a_data_folder_that_another_server_holds_is_left_to_it(server):
    assert f"held by another Loopstop server (process {server.process.pid})" in complaint(serve(server.data))
    assert server.get("/check")["allow"]


def test_a_data_folder_that_cannot_work_is_named(tmp_path):
    (tmp_path / "file").touch()
    assert "it is not a folder" in complaint(serve(tmp_path / "file"))
    assert "with a '?' in it" in complaint(serve(tmp_path / "what?"))


@pytest.mark.parametrize(
    "dsn", ["postgres://user:hunter2@127.0.0.1/db", "http://user:hunter2@127.0.0.1:port/db"]
)
def test_a_dsn_that_can_never_work_is_named_without_its_password(tmp_path, dsn):
    message = complaint(serve(tmp_path, "--clickhouse", dsn))
    assert f"cannot use ClickHouse at {dsn.replace('user:hunter2@', '')}" in message
    assert "hunter2" not in message


def test_it_does_not_listen_beyond_loopback_without_a_token(tmp_path):
    assert "set LOOPSTOP_TOKEN" in complaint(serve(tmp_path, "--host", "0.0.0.0"))


@pytest.mark.parametrize("command", ["serve", "demo"])
def test_a_missing_extra_is_named(command):
    without = python("import sys; sys.modules['fastapi'] = None; from loopstop_cli.main import main; main()")
    assert "needs the [server] extra" in complaint(
        subprocess.run([*without, command], capture_output=True, text=True)
    )


def test_a_second_interrupt_does_not_cut_the_drain_short(own_server):
    server = own_server()
    server.process.send_signal(signal.SIGINT)
    time.sleep(0.05)
    assert server.stop(signal.SIGINT) == 0
