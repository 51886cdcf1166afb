import time

import pytest
import requests

from loopstop_api.tokens import PASS_SECONDS, Holder, Tokens
from tests.api.test_access import EVERYTHING, SECRETS, guarded  # noqa: F401
from tests.dashboards.test_report import Page
from tests.processes import eventually, free_port
from tests.traces import Agent, stamped

PAGES = ("/", "/sessions", "/loops", "/orders")


@pytest.fixture
def browser_of(guarded):  # noqa: F811
    def signed_in(role, then="/"):
        http = requests.Session()
        http.trust_env = False
        http.answer = http.post(
            f"{guarded.url}/sign-in", {"token": SECRETS[role], "then": then}, allow_redirects=False
        )
        return http

    return guarded.url, signed_in


def test_pages_need_a_viewer_and_carry_a_security_policy(browser_of):
    url, signed_in = browser_of
    agent, viewer = signed_in("agent"), signed_in("viewer")
    assert (agent.answer.status_code, len(agent.cookies)) == (401, 0)
    for path in (
        *PAGES,
        "/session?id=a",
        "/session/report?id=a",
        "/session/fold?id=a&step=1",
        "/reach?all=true",
    ):
        assert agent.get(url + path).url.startswith(f"{url}/sign-in?then=")
        assert (
            agent.get(url + path, headers={"Authorization": f"Bearer {SECRETS['agent']}"}).status_code == 403
        )
        answer = viewer.get(url + path)
        assert (answer.url, "default-src 'none'" in answer.headers["Content-Security-Policy"]) == (
            url + path,
            True,
        )


def test_the_cookie_alone_gives_no_order_and_a_viewers_gives_none_at_all(browser_of):
    url, signed_in = browser_of
    own = {"Loopstop-Dashboard": "1"}
    assert signed_in("operator").post(f"{url}/api/v1/kills", json=EVERYTHING).status_code == 401
    assert signed_in("viewer").post(f"{url}/api/v1/kills", json=EVERYTHING, headers=own).status_code == 403
    assert signed_in("operator").get(f"{url}/api/v1/kills", headers=own).json() == []


@pytest.mark.parametrize(
    "then", ["//example.org", "/\\example.org", "https://example.org", "/\t/example.org"]
)
def test_signing_in_leads_to_no_other_site(browser_of, then):
    assert browser_of[1]("viewer", then).answer.headers["Location"] == "/"


def test_a_sign_in_ends_with_its_time_and_with_its_token(monkeypatch):
    tokens = Tokens({b"first": Holder("viewer", "ann")})
    given = tokens.pass_for("first")
    until, _, signature = given.partition(".")
    assert tokens.holder_of_pass(given).name == "ann"
    assert tokens.holder_of_pass(f"{int(until) + 1}.{signature}") is None
    assert Tokens({b"second": Holder("viewer", "ann")}).holder_of_pass(given) is None
    later = time.time() + PASS_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert tokens.holder_of_pass(given) is None


def test_the_fleet_page_has_the_tensest_first_and_counts_a_resent_call_once(own_server):
    server = own_server()
    for name, laps in (("calm", 1), ("tense", 4)):
        agent = Agent(name)
        agent.clock.now = time.time() - 30
        spans = stamped(agent.prompt("Go.").loop(laps, tokens=990).spans)
        for _ in range(2):
            server.send(spans)
    text = Page(server.call("GET", "/").text).text
    assert text.index("tense") < text.index("calm")
    rate = int(text.partition("Spend in the last minute")[2].split()[1].replace(",", ""))
    assert 5000 <= rate <= 6000


def test_without_the_store_the_fleet_and_its_switch_are_there(own_server):
    server = own_server("--clickhouse", f"http://127.0.0.1:{free_port()}")
    server.kill("the store is no excuse", all=True)
    answers = {path: server.call("GET", path) for path in PAGES}
    assert [answer.status_code for answer in answers.values()] == [200, 503, 503, 200]
    assert all("the store is no excuse" in one.text and "Kill switch" in one.text for one in answers.values())


def test_an_open_breaker_and_a_session_with_no_span_yet_are_shown(own_server, tmp_path):
    (tmp_path / "policy.toml").write_text("breaker.kills = 1")
    server, agent = own_server("--policy", tmp_path / "policy.toml"), Agent()
    agent.clock.now = time.time()
    server.send(stamped(agent.prompt("Go.").loop(5).spans))
    eventually(lambda: "Open, trial at" in Page(server.call("GET", "/").text).text)
    unseen = server.call("GET", "/session?id=unseen")
    assert (unseen.status_code, "Kill session unseen" in unseen.text) == (404, True)
    for order in server.get("/orders"):
        assert order["reason"] in Page(server.call("GET", f"/order?id={order['id']}").text).text


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [("/sessions/<b>", 404, "/sessions/<b>"), ("/session", 422, "id"), ("/loops?since=1y", 422, "'30d'")],
)
def test_a_wrong_address_is_a_page_for_a_person_and_json_for_a_program(browser_of, path, status, cause):
    url, signed_in = browser_of
    operator = signed_in("operator")
    shown = operator.get(url + path, headers={"Accept": "text/html"})
    assert (shown.status_code, "Content-Security-Policy" in shown.headers) == (status, True)
    text = Page(shown.text).text
    assert "Kill switch" in text
    assert cause in text.partition("Skip to the content")[2].partition("There is no such page")[2]
    assert "without the store" not in text
    assert list(operator.get(url + path).json()) == ["detail"]


def test_a_wrong_address_that_needs_no_sign_in_shows_no_orders(browser_of):
    answer = requests.get(f"{browser_of[0]}/static/none", headers={"Accept": "text/html"}, timeout=60)
    assert (answer.status_code, answer.json()) == (404, {"detail": "Not Found"})


def test_a_session_is_not_said_to_wait_once_its_pause_is_approved(server, session_id):
    body = {"match": {"session": session_id}, "reason": "a look"}
    order = server.call("POST", "/api/v1/pauses", json=body).json()["id"]
    heard = {"order": order, "state": "waiting", "process": "p", "service": "s", "session": session_id}
    assert server.call("POST", "/api/v1/acknowledgements", json=[heard]).ok
    assert "it waits for an approval" in server.call("GET", f"/order?id={order}").text
    assert server.call("POST", f"/api/v1/pauses/{order}/approval").ok
    after = server.call("GET", f"/order?id={order}").text
    assert ("it waited until the pause ended" in after, ">waiting<" in after) == (True, False)
