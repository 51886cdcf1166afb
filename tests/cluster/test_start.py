import subprocess
from contextlib import closing

import pytest

from loopstop_processor.cluster.connection import Connection
from loopstop_processor.cluster.partitions import Partitions, QueueSettings
from loopstop_processor.errors import CannotStart
from tests.cluster.machines import Nats, free_ports
from tests.processes import loopstop, python


@pytest.mark.parametrize(
    ("nats", "has_store", "env", "cause"),
    [
        ("nats://127.0.0.1:{}", False, {}, "--nats needs --clickhouse"),
        ("http://ann:hunter2@127.0.0.1:{}", True, {}, "--nats takes URLs such as"),
        ("nats://127.0.0.1:{},", True, {}, "--nats takes URLs such as"),
        ("nats://127.0.0.1:{}", True, {"LOOPSTOP_PARTITIONS": "0"}, "LOOPSTOP_PARTITIONS must be"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, nats, has_store, env, cause):
    (port,) = free_ports(1)
    store = ("--clickhouse", f"http://127.0.0.1:{port}") * has_store
    options = ("--port", 0, "--grpc-port", 0, "--data", tmp_path, "--nats", nats.format(port), *store)
    done = loopstop("serve", *options, env=env)
    assert done.returncode
    assert cause in done.stderr.splitlines()[-1]
    assert "hunter2" not in done.stderr


def test_one_nats_server_will_do_and_the_first_node_settles_the_partitions(tmp_path):
    settings = "authorization { user: ann, password: right }\nmax_payload: 65536"
    with closing(Nats(tmp_path, size=1, settings=settings)) as nats:
        with pytest.raises(CannotStart, match="Authorization Violation") as refusal:
            Connection([nats.urls[0].replace("//", "//ann:hunter2@")], "tests")
        assert "hunter2" not in str(refusal.value)

        with closing(Connection([nats.urls[0].replace("//", "//ann:right@")], "tests")) as connection:
            with pytest.raises(CannotStart, match="too little storage"):
                Partitions(connection, QueueSettings(megabytes=1 << 30))
            first, second = (Partitions(connection, QueueSettings(count, 1)) for count in (3, 5))
    assert (first.count, second.count) == (3, 3)
    assert first.largest_message < 65536


def test_a_lone_server_loads_nothing_of_nats():
    program = python("import sys, loopstop_api.server; sys.exit('nats' in sys.modules)")
    assert subprocess.run(program).returncode == 0
