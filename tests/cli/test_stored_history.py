import json
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from loopstop_cli import store
from loopstop_cli.meter import Meter
from loopstop_cli.spool import REQUEST_BYTES
from loopstop_processor.otlp.files import read_file
from tests.processes import Server, complaint, eventually, loopstop
from tests.traces import Agent, protobuf, put, stamped
from tests.web import running

VIEWER, OPERATOR = "a-viewers-long-secret", "an-operators-long-secret"
# One kill would open a breaker, and one call would use up the day's tokens.
HAIR_TRIGGER = "breaker = { kills = 1, share = 0 }\nbudgets.service.tokens_per_day = 1000\n"


def command(server, *arguments, token=OPERATOR):
    return loopstop(*arguments, env={"LOOPSTOP_URL": server.url, "LOOPSTOP_TOKEN": token})


def answer(server, *arguments, **options):
    done = command(server, *arguments, "--json", **options)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def contents(*paths):
    spans = [one for path in paths for one in read_file(path, pytest.fail).spans]
    return sorted((one.original.SerializeToString(), one.envelope) for one in spans)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    (folder / "policy.toml").write_text(f'{HAIR_TRIGGER}services.watched.mode = "observe"')
    tokens = {"LOOPSTOP_VIEWER_TOKENS": f"vera:{VIEWER}", "LOOPSTOP_TOKEN": OPERATOR}
    started = Server(folder, "--policy", folder / "policy.toml", env=tokens).start()
    started.http.headers["Authorization"] = f"Bearer {OPERATOR}"
    yield started
    assert started.stop() == 0


def test_an_import_is_listed_with_its_findings_but_stops_nobody_and_counts_once(guarded, tmp_path):
    spans = stamped(Agent("old").prompt("Go.").loop(8, tokens=900).spans)
    (tmp_path / "old").write_bytes(protobuf(spans, service="archive"))
    notices = guarded.get("/notices")
    assert answer(guarded, "import", tmp_path) == {"sessions": 1, "added": 16, "known": 0}
    assert answer(guarded, "import", tmp_path) == {"sessions": 1, "added": 0, "known": 16}

    guarded.send(stamped(Agent("new").prompt("Go.").loop(1, tokens=10).spans), service="archive")
    assert guarded.get("/check", session="new", service="archive", agent="agent")["allow"]
    assert (guarded.get("/orders"), guarded.get("/notices")) == ([], notices)
    assert "loopstop_live_sessions 1.0" in guarded.call("GET", "/metrics").text
    found = guarded.report("old")["live_findings"]
    assert [(one["detector"], one["mode"]) for one in found] == [("repeat", "observe")]
    (listed,) = guarded.get("/sessions", service="archive", verdict="kill")
    assert (listed["session_id"], listed["steps"], listed["tension"]) == ("old", 16, None)
    (loop,) = eventually(lambda: guarded.get("/loops", service="archive"))
    assert (loop["example_session"], loop["loops"], loop["stopped"]) == ("old", 1, 0)


def test_export_then_import_gives_back_every_byte_even_of_a_session_larger_than_a_request(
    guarded, server, tmp_path, session_id
):
    large, plain = Agent(session_id).prompt("Go.").loop(6), Agent(None, plain=True).prompt(session_id).loop(3)
    for span in large.spans:
        put(span, {"padding": span.span_id.hex() * (REQUEST_BYTES // 100)})
    # A field from some later version of OTLP.
    plain.spans[0].MergeFromString(b"\xf8\x07\x2a")
    (tmp_path / "sent").write_bytes(protobuf(large.spans + plain.spans, service=session_id))
    assert guarded.export((tmp_path / "sent").read_bytes(), path="/api/v1/imports").ok

    assert command(guarded, "export", "--service", session_id, "-o", tmp_path / "out.gz").returncode == 0
    assert answer(server, "import", tmp_path / "out.gz") == {"sessions": 2, "added": 15, "known": 0}
    by_a_trace = plain.spans[-1].trace_id.hex()
    assert command(server, "export", session_id, by_a_trace, "-o", tmp_path / "back").returncode == 0
    assert contents(tmp_path / "back") == contents(tmp_path / "sent")
    assert [one["after_tool_calls"] for one in server.report(session_id)["live_findings"]] == [5]


def test_a_loop_that_is_split_over_two_imports_is_found(server, tmp_path, session_id):
    spans = Agent(session_id).prompt("Go.").loop(6).spans
    for half in (spans[6:], spans[:6]):
        assert server.export(protobuf(half), path="/api/v1/imports").json()["added"] == 6
    assert [one["detector"] for one in server.report(session_id)["live_findings"]] == ["repeat"]


def test_every_page_of_sessions_is_gone_through(server, session_id, monkeypatch):
    names = [f"{session_id}-{number}" for number in range(5)]
    server.send([span for name in names for span in Agent(name).loop(1).spans], service=session_id)
    monkeypatch.setattr(store, "_PAGE", 2)
    listed = store.Store(server.url, Meter()).sessions(3600, session_id)
    assert sorted(one.session_id for one in listed) == names


def test_an_import_waits_out_a_server_that_is_full(server, tmp_path, session_id):
    turns = iter([200, 503, 503, 200])

    class Front(BaseHTTPRequestHandler):
        def do_POST(self):
            body, status = self.rfile.read(int(self.headers["Content-Length"])), next(turns)
            content = server.export(body, path=self.path).content if status == 200 else b""
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)

    (tmp_path / "a").write_bytes(protobuf(Agent(session_id).loop(2).spans))
    with running(HTTPServer(("127.0.0.1", 0), Front)) as url:
        assert loopstop("import", tmp_path, "--url", url).stdout == "Imported 4 spans of 1 session.\n"
    assert (server.report(session_id)["spans"], list(turns)) == (4, [])


def test_what_is_no_import_is_refused_with_the_cause(guarded, tmp_path):
    assert guarded.export(b"no trace", path="/api/v1/imports").status_code == 400
    assert guarded.export(b"{}", "application/json", path="/api/v1/imports").status_code == 415
    assert "can only read" in complaint(command(guarded, "import", tmp_path, token=VIEWER))


def test_an_export_that_fails_leaves_the_old_file_as_it_was(server, tmp_path, session_id):
    server.send(Agent(session_id).loop(1).spans)
    (tmp_path / "out").write_text("older")
    assert "no session 'nobody'" in complaint(
        command(server, "export", session_id, "nobody", "-o", tmp_path / "out")
    )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


def test_a_session_that_was_really_killed_is_spared_by_a_looser_policy(server, tmp_path, session_id):
    server.send(stamped(Agent(session_id).prompt("Go.").loop(5).spans, run=session_id), service=session_id)
    eventually(lambda: server.report(session_id)["live_findings"])
    (tmp_path / "loose.toml").write_text("detectors.repeat.times = 20")
    text = command(server, "backtest", "--service", session_id, "--policy", tmp_path / "loose.toml").stdout
    assert "would be spared\n  This policy      no stop in the 10 recorded steps\n" in text
    assert "A stopped run has no spans past its stop" in text


def test_a_viewer_sees_whom_enforcing_would_kill_and_which_kill_may_be_false(guarded, tmp_path):
    recovers = Agent("recovers\x1b[2J").prompt("Go.").loop(6).step("read", {"page": 1}, "Acme makes anvils.")
    recovers.reply("Anvils.")
    for agent in (Agent("stuck").prompt("Go.").loop(7, tokens=10), recovers, Agent("fine").edit_and_test(2)):
        guarded.send(stamped(agent.spans, run=agent.session, stream=agent.session), service="watched")
    eventually(lambda: guarded.report("stuck")["live_findings"])
    (tmp_path / "observe.toml").write_text('mode = "observe"')
    backtest = ("backtest", "--service", "watched", "--since", "1h", "--policy")

    result = answer(guarded, *backtest, "default", token=VIEWER)
    assert sorted((one["change"], one["sequel"]["new_results"]) for one in result["sessions"]) == [
        *[("killed", 0), ("killed", 1)]
    ]
    totals = result["totals"]
    assert (totals["sessions"], totals["suspect"], totals["saved"]["tokens"]) == (3, 1, 40)
    assert totals["recorded"] == totals["current"] == {"kill": 0, "pause": 0, "observed": 2, "untouched": 1}

    text = command(guarded, *backtest, "default", token=VIEWER).stdout
    assert "recovers\\x1b[2J (watched): would be killed\n  This policy      kill at step 10 (repeat)" in text
    assert text.count("MAY BE A FALSE KILL") == 1
    assert "Budgets per user or service are not replayed" in text
    text = command(guarded, *backtest, tmp_path / "observe.toml", token=VIEWER).stdout
    assert 'it kills nobody. With mode = "enforce" it would stop 2 sessions.' in text


def test_a_token_may_end_in_a_line_break_and_a_misquoted_one_is_named(guarded):
    assert command(guarded, "loops", token=f"{VIEWER}\r\n").returncode == 0
    refusal = complaint(command(guarded, "loops", token=f"\u201c{VIEWER}\u201d"))
    assert ("LOOPSTOP_TOKEN holds a character" in refusal, VIEWER in refusal) == (True, False)


@pytest.mark.parametrize("arguments", [("loops",), ("export", "some-session")])
def test_a_url_with_a_path_is_named_as_the_cause(server, arguments):
    assert "with no path" in complaint(command(server, *arguments, "--url", f"{server.url}/v1/traces"))


@pytest.mark.parametrize("name", ["out.jsonl", "out.json.gz"])
def test_export_writes_no_protobuf_under_a_name_that_promises_json(server, tmp_path, name):
    done = command(server, "export", "-o", tmp_path / name)
    assert (done.returncode, "protobuf, not JSON" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_a_session_that_is_given_to_analyze_as_a_file_leads_to_the_option(server):
    assert "give --session" in complaint(command(server, "analyze", "ticket-4711"))
    assert "--session" not in complaint(command(server, "analyze", "missing.pb"))
