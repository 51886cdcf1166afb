"""No Docker engine runs the compose file here, so its command lines, settings and files are run as processes.

Only names, ports and paths are changed. ClickHouse is the tests' own, and Grafana is not run.
"""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import grpc
import pytest
import requests

from tests.cluster.machines import ClickHouse, free_ports
from tests.processes import LOOPSTOP, ROOT, eventually
from tests.traces import Agent, protobuf

SECRETS = {
    "LOOPSTOP_TOKEN": "a-token-for-the-tests",
    "NATS_PASSWORD": "4e1f09ab",
    "CLICKHOUSE_PASSWORD": "secret",
    "GRAFANA_PASSWORD": "another",
}
BEARER = f"Bearer {SECRETS['LOOPSTOP_TOKEN']}"


def program(name):
    found = shutil.which(name, path=f"{os.environ.get('PROGRAMS', '')}:{os.environ['PATH']}:/usr/sbin")
    assert found, f"these tests need {name}, which `make test-cluster` installs"
    return found


def configure(secrets):
    command = [program("docker-compose"), "--env-file", os.devnull, "--profile", "demo", "config"]
    return subprocess.run(
        [*command, "--format", "json"], env=secrets, cwd=ROOT, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def services():
    done = configure(SECRETS)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def mounted(service):
    return {one["target"]: one["source"] for one in service.get("volumes", ()) if one["type"] == "bind"}


def replaced(text, changes):
    return re.sub("|".join(map(re.escape, changes)), lambda found: str(changes[found[0]]), text)


def answers(url):
    try:
        return requests.get(url, timeout=5).ok
    except requests.RequestException:
        return False


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    done = configure({name: value for name, value in SECRETS.items() if name != missing})
    assert (done.returncode != 0, missing in done.stderr) == (True, True)


def test_images_are_pinned_and_checked_ports_are_on_loopback_and_replicas_share_nothing(services):
    for service in services.values():
        assert "build" in service or re.search(r":\d+\.\d+\.\d+", service["image"])
        assert "build" in service or service["healthcheck"]["test"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert all(Path(source).exists() for source in mounted(service).values())
    assert not services["loopstop"].keys() & {"ports", "volumes", "container_name"}


def test_the_services_run_as_they_are_written_stop_the_demos_loops_and_outlive_a_replica(services, tmp_path):
    nats_port, monitor, gateway, grpc_gateway, *ports = free_ports(8)
    replicas = list(zip(ports[:2], ports[2:], strict=True))

    def start(name, executable, changes, *more):
        service = services[name]
        changes = changes | mounted(service)
        command = [*executable, *(replaced(word, changes) for word in service["command"] or ()), *more]
        settings = {key: replaced(v, changes) for key, v in service.get("environment", {}).items() if v}
        process = stack.enter_context(subprocess.Popen(command, env=os.environ | settings))
        stack.callback(process.terminate)
        return process

    def await_health(name, changes):
        eventually(lambda: answers(replaced(services[name]["healthcheck"]["test"][-1], changes)))

    with ExitStack() as stack:
        clickhouse = stack.enter_context(closing(ClickHouse(tmp_path)))
        changes = {"4222": nats_port, "8222": monitor, "/data": tmp_path / "nats"}
        start("nats", [program("nats-server")], changes, "--addr", "127.0.0.1")
        await_health("nats", changes)

        peers = {"nats:4222": f"127.0.0.1:{nats_port}", "clickhouse:8123": f"127.0.0.1:{clickhouse.port}"}
        nodes = []
        for http, rpc in replicas:
            own = {"0.0.0.0": "127.0.0.1", "4318": http, "4317": rpc, "/data": tmp_path / str(http)}
            nodes.append(start("loopstop", LOOPSTOP, peers | own))
        eventually(lambda: all(answers(f"http://127.0.0.1:{http}/healthz") for http, _ in replicas))

        text = Path(mounted(services["gateway"])["/etc/nginx/nginx.conf"]).read_text()
        for port, targets in (("4318", ports[:2]), ("4317", ports[2:])):
            listed = "".join(rf"server 127.0.0.1:{target}\1" for target in targets)
            text = re.sub(rf"server loopstop:{port} resolve(.*;)", listed, text)
        listening = {
            "listen 4318": f"listen 127.0.0.1:{gateway}",
            "listen 4317": f"listen 127.0.0.1:{grpc_gateway}",
        }
        (tmp_path / "nginx.conf").write_text(replaced(text, listening | {"/tmp/": f"{tmp_path}/"}))
        # Under root it would look for a group named nobody.
        alone = "daemon off; master_process off; user root root;"
        options = ("-c", tmp_path / "nginx.conf", "-e", "stderr", "-g", alone)
        start("gateway", [program("nginx"), *options], {})
        await_health("gateway", {"4318": gateway})

        assert start("demo", LOOPSTOP, {"gateway:4318": f"127.0.0.1:{gateway}"}).wait(240) == 0

        nodes[0].kill()
        nodes[0].wait()
        with grpc.insecure_channel(f"127.0.0.1:{grpc_gateway}") as channel:
            export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
            export(protobuf(Agent("later").prompt("Go.").loop(1).spans), 60, [("authorization", BEARER)])

        def listed_services():
            url = f"http://127.0.0.1:{gateway}/api/v1/sessions"
            answer = requests.get(url, headers={"Authorization": BEARER}, timeout=60)
            sessions = answer.json() if answer.ok else ()
            return {name for one in sessions for name in (one["session_id"], *one["services"])}

        eventually(
            lambda: {"later", "researcher", "coder", "searcher", "planner", "reviewer"} <= listed_services()
        )
