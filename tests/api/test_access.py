import grpc
import pytest

from loopstop.testing import say
from loopstop_api.tokens import Tokens
from loopstop_processor.errors import CannotStart
from tests.processes import AGENT, Server, complaint, eventually, loopstop
from tests.traces import Agent, protobuf

SECRETS = {role: f"the-secret-of-the-{role}" for role in ("agent", "viewer", "operator")}
EVERYTHING = {"match": {"all": True}, "reason": "a drill", "author": "someone else"}


def bearer(role):
    return {"Authorization": f"Bearer {SECRETS[role]}"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    tokens = {f"LOOPSTOP_{role.upper()}_TOKENS": f"{role}-1:{secret}" for role, secret in SECRETS.items()}
    server = Server(tmp_path_factory.mktemp("guarded"), env=tokens).start()
    server.http.headers.update(bearer("operator"))
    yield server
    assert server.stop() == 0


def test_each_route_is_open_to_just_the_roles_that_need_it(guarded):
    paths = guarded.call("GET", "/openapi.json").json()["paths"]
    routes = {(method.upper(), path) for path in paths for method in paths[path]} - {
        ("GET", "/healthz"),
        ("GET", "/readyz"),
    }

    def open_to(headers):
        statuses = {}
        for method, path in routes:
            with guarded.call(method, path, headers=headers, stream=True) as response:
                statuses[method, path] = response.status_code
        return {route for route, status in statuses.items() if status not in (401, 403)}

    assert {path for _, path in open_to(bearer("agent")) if not path.startswith("/v1/")} == {
        "/api/v1/check",
        "/api/v1/push",
        "/api/v1/presence",
        "/api/v1/acknowledgements",
        "/api/v1/quotas",
    }
    assert open_to(bearer("viewer")) == {route for route in routes if route[0] == "GET"}
    assert open_to(bearer("operator")) == routes
    assert open_to({"Authorization": "Bearer é"}) == set()


def test_a_change_of_policy_is_audited_under_the_tokens_name(guarded):
    body = {"text": "budgets.run.steps = 5000", "reason": "a long job", "author": "someone else"}
    assert guarded.call("PUT", "/api/v1/policy", json=body).status_code == 200
    (entry,) = guarded.get("/audit", limit=1)
    assert (entry["action"], entry["author"], entry["reason"]) == ("policy", "operator-1", "a long job")


def test_grpc_takes_an_agents_spans_and_not_a_viewers(guarded):
    body = protobuf(Agent().loop(1).spans)
    with grpc.insecure_channel(f"127.0.0.1:{guarded.grpc_port}") as channel:
        export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        assert export(body, metadata=[("authorization", bearer("agent")["Authorization"])]) == b""
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            export(body, metadata=[("authorization", bearer("viewer")["Authorization"])])


def test_an_agent_obeys_an_order_that_it_cannot_release_and_the_log_names_the_tokens(guarded, scripted):
    model = scripted([say("Hello.")])
    as_agent = {"LOOPSTOP_URL": guarded.url, "LOOPSTOP_TOKEN": SECRETS["agent"], **model.environment}
    order = guarded.call("POST", "/api/v1/kills", json=EVERYTHING).json()["id"]
    assert (loopstop("run", "--", *AGENT, env=as_agent).returncode, model.requests) == (3, [])
    eventually(lambda: guarded.acknowledged(order, "stopped"))
    assert "an agent's token can only" in complaint(loopstop("release", "--all", env=as_agent))
    assert "1 order stands" in loopstop("doctor", env=as_agent).stdout

    as_operator = as_agent | {"LOOPSTOP_TOKEN": SECRETS["operator"]}
    assert loopstop("release", "--all", "--reason", "it is over", env=as_operator).returncode == 0
    released, killed = guarded.get("/audit", limit=2)
    assert [
        (one["action"], one["author"], one["reason"], one["order"]["id"]) for one in (killed, released)
    ] == [
        ("kill", "operator-1", "a drill", order),
        ("release", "operator-1", "it is over", order),
    ]
    assert guarded.get("/audit", limit=1, before=released["number"]) == [killed]
    assert "it is over" in loopstop("audit", env=as_agent | {"LOOPSTOP_TOKEN": SECRETS["viewer"]}).stdout


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"LOOPSTOP_OPERATOR_TOKENS": "ann:short-hush"}, "entry 1 of LOOPSTOP_OPERATOR_TOKENS"),
        ({"LOOPSTOP_VIEWER_TOKENS": f"ann:{'hush' * 4}, {'hush' * 5}"}, "entry 2 of LOOPSTOP_VIEWER_TOKENS"),
        (
            {"LOOPSTOP_TOKEN": "hush" * 4, "LOOPSTOP_AGENT_TOKENS": f"fleet:{'hush' * 4}"},
            "the secret of fleet",
        ),
        ({"LOOPSTOP_AGENT_TOKENS": f"fleet:{'hush' * 4}"}, "no token could give"),
    ],
)
def test_tokens_that_cannot_work_are_refused_without_being_shown(environment, cause):
    with pytest.raises(CannotStart, match=cause) as caught:
        Tokens.from_environment(environment)
    assert "hush" not in str(caught.value)
