"""What leaves the process, and that the server makes the same of it as of the real content."""

import json
import os
import re
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import loopstop
from loopstop._internal import lifecycle, tracing
from loopstop._internal.exchange import Answer, model_attributes
from loopstop._internal.formats import anthropic_messages, chat_completions, converse, responses
from loopstop._internal.privacy import recognition
from loopstop._internal.privacy.masking import Masker
from loopstop.testing import call, say
from loopstop_detection import replay
from loopstop_detection.dialects import read_step
from loopstop_detection.session import Session
from loopstop_processor.otlp.files import read_file
from tests import processes
from tests.traces import DEFAULT

# Put together here, so that no scanner takes this file for a leak.
RANDOM = "Zq8x" + "T3vB7nK1" * 5
KEY = f"sk-proj-{RANDOM}"
MASKS = re.compile(r"\[masked:[a-z]{16}\]")


@pytest.fixture
def export(tmp_path):
    """Starts Loopstop with these settings, and gives the file that it records to."""

    def start(**settings):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.pb"
        loopstop.init(record=path, service="tests", **settings)
        return path

    return start


def steps_in(path):
    return [read_step(received.span) for received in read_file(path, pytest.fail).spans]


def servers_findings(path):
    """What an engine that has only the export finds, and would order."""
    engine = Session(DEFAULT)
    return [(f.detector, f.after_tool_calls) for step in steps_in(path) for f in engine.observe(step)]


def play(calls, waits=()):
    """Tool calls in one session, on a clock that needs no waiting."""
    runtime, now = lifecycle.runtime(), time.time_ns()
    conversation = runtime.conversations.begin(None)
    for number, (arguments, result) in enumerate(calls):
        now += int(1e9 * (waits[number] if waits else 0.01))
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "fetch",
            "gen_ai.tool.call.arguments": json.dumps(arguments),
            "gen_ai.tool.call.result": result,
        }
        routed = tracing.span_context(None, lambda span: runtime.journal.add(conversation, "run", span))
        tracing.tracer().start_span("fetch", routed, attributes=attributes, start_time=now).end(now)


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("My key is @.", KEY),
        ("first line\\n@", f"sk-ant-api03-{RANDOM}"),
        ("密钥是@", f"ghp_{RANDOM}"),
        ("aws @ here", "AKIA" + "A1B2" * 4),
        ("jwt @", f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}"),
        ("curl -H 'Authorization: Bearer @' x", "abc123def456"),
        ("Authorization: Basic @", "dXNlcjpwYXNzd29yZA=="),
        ("curl -s -u ann:@ x", "opensesame"),
        ("Cookie: @\nAccept: */*", "sid=abcdefgh; theme=dark"),
        ("postgres://ann:@\x40db/orders", "p\x40ssword"),
        ("https://x.test/a?api_key=@&page=2", "abcdef"),
        ("https://x.test/a?sig=@&page=2", RANDOM),
        ("export DB_PASSWORD=@ && run", "horse&staple"),
        ("db:\n  password: @\n", "hunter2"),
        ("İİ The password is @.", "hunter2"),
        ("mysql --password=@ orders", "opensesame"),
        ("connect(password='@')", "correct horse"),
        ('cut short: {\\"client_secret\\": \\"@\\", \\"a', "correct horse"),
        ('{"user": "ann", "password": "@"}', "correct horse"),
        ('{"password": "@", "password": null}', "opensesame"),
        ("DB_PASS=@ ./start", "hunter2hunter2"),
        ("**Password:** @", "hunter2!x"),
        ("<login><password>@</password></login>", "opensesame"),
        ("mysql -u root -p@ shop", "opensesame"),
        ("- name: DB_PASSWORD\n  value: @\n", "opensesame"),
        ('[{"name": "OPENAI_API_KEY", "value": "@"}, {"name": "REGION", "value": "eu"}]', "opensesame"),
        ('{"headers": {"X-Api-Key": ["@"]}, "n": 123456789012345678901234567890}', "abcdef"),
        ("-----BEGIN RSA PRIVATE KEY-----@-----END RSA PRIVATE KEY-----", f"\n{RANDOM}\n{RANDOM}\n"),
        ("-----BEGIN PRIVATE KEY-----@", f"\\n{RANDOM}"),
    ],
)
def test_a_secret_is_masked_and_nothing_around_it(text, secret):
    before, _, after = text.partition("@")
    assert MASKS.sub("*", Masker().text(before + secret + after)) == f"{before}*{after}"


@pytest.mark.parametrize(
    "text",
    [
        "The password is wrong. Reset your password: https://x.test/reset1",
        "The bearer presented a token: nothing more. See sk-learn-and-other-libraries.",
        "risk-Assessment-for-the-third-quarter",
        '{"first_pass": "done", "bypass": "route66!", "fields": [{"name": "password"}, {"value": "Ann"}]}',
        "mysql --port 3306 -p shop",
        "def login(user: str, password: str, token: Token | None = None):",
        'password = input("Password: ") or read("file")',
        "connect(password=password, api_key=self.key2, secret=sha256(seed))",
        'API_KEY=$KEY PWD=/home/ann url = f"postgres://ann:{password}@db"',
        "http://localhost:8080/users?mail=ann@x.test",
        '{"max_tokens": 100, "token": "the", "next_page_token": "CiAKGjBpNDd2Nmp2", "password": null}',
        '{"properties": {"password": {"type": "string"}}, "required": ["password", "user"]}',
    ],
)
def test_prose_and_code_are_left_alone(text):
    assert Masker().text(text) == text


@given(st.text(st.characters() | st.sampled_from('"\\\n\ud800')), st.integers(1, 4), st.booleans())
def test_json_inside_json_stays_json_and_is_masked_alike_at_any_depth(noise, depth, ascii_only):
    masker, text = Masker(), json.dumps({"note": f"{noise}\n{KEY}", "password": 123456})
    plain = json.loads(masker.text(text))
    for _ in range(depth):
        text = json.dumps([{"content": text}], ensure_ascii=ascii_only)
    masked = masker.text(text)
    assert masked == masker.text(text) == Masker().text(text)
    for _ in range(depth):
        masked = json.loads(masked)[0]["content"]
    assert json.loads(masked) == plain
    assert MASKS.fullmatch(plain["password"])
    assert KEY not in plain["note"]


@pytest.mark.parametrize("bait", ["eyJ-", "://a:", "password=a.", 'token=\\"', "curl -u ", "[", "\\"])
def test_a_secret_is_found_behind_hostile_text(bait):
    """A pattern that is quadratic in any of these would take minutes."""
    assert KEY not in Masker().text(f"{bait * (300_000 // len(bait))} {KEY}")


@pytest.fixture
def wire(server):
    """The URL of a relay to the server, and all that was sent through it."""
    sent = []

    def pump(source, sink, seen):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                seen += data
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            sent.append(seen := bytearray())
            with socket.create_connection(("127.0.0.1", server.port)) as upstream:
                threading.Thread(target=pump, args=(upstream, self.request, bytearray()), daemon=True).start()
                pump(self.request, upstream, seen)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{relay.server_address[1]}", lambda: b"".join(sent)
        loopstop.init()
        relay.shutdown()


@pytest.mark.parametrize("privacy", [None, "hash", "off"])
def test_what_reaches_a_real_server_and_a_recording(
    server, wire, export, scripted, agent, session_id, privacy
):
    url, sent = wire
    path = export(url=url, privacy=privacy, mask=[r"CUST-\d+"])
    model = scripted([call("search_web", query="walrus", api_key="opensesame")])
    looping = agent(model, lambda **_: "Nothing on pelicans for CUST-4711.")
    looping.messages.append({"role": "system", "content": "You are a heron."})
    with pytest.raises(loopstop.AgentKilled), loopstop.session(session_id):
        looping.ask(f"Find the ocelot with {KEY}.")
    assert KEY in model.requests[0].prompt

    processes.eventually(lambda: server.report(session_id).get("stops"))
    report = server.report(session_id)
    assert (report["verdict"], report["input_tokens"]) == ("kill", model.input_tokens)
    assert report["findings"][0]["message"] == "search_web ran 5 times with the same arguments and result"
    content, secrets = {"walrus", "pelicans", "heron", "ocelot"}, {KEY, "opensesame", "CUST-4711"}
    expected = {None: content, "hash": set(), "off": content | secrets}[privacy]
    for left in (sent(), path.read_bytes()):
        assert {word for word in content | secrets if word.encode() in left} == expected


@pytest.mark.parametrize(("privacy", "private"), [("mask", KEY), ("hash", "the ocelot")])
@pytest.mark.parametrize("operation", ["chat", "execute_tool", "invoke_agent", "unheard_of"])
def test_no_corner_of_a_span_lets_it_out(export, privacy, private, operation):
    path, runtime = export(privacy=privacy), lifecycle.runtime()
    conversation = runtime.conversations.begin(None)
    keys = ("gen_ai.system_instructions", "gen_ai.tool.definitions", "loopstop.state", "error.type", "novel")
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.tool.call.arguments": json.dumps({private: 1}),
        "list": [private],
        **dict.fromkeys(keys, f"as {private}"),
    }
    if operation == "execute_tool" and privacy == "mask":
        attributes["gen_ai.tool.name"] = "fetch"
    routed = tracing.span_context(None, lambda span: runtime.journal.add(conversation, "run", span))
    with suppress(ValueError), tracing.tracer().start_as_current_span(private, routed, attributes=attributes):
        raise ValueError(private)
    assert [step.error for step in steps_in(path)] == [True]
    assert private.encode() not in path.read_bytes()


BACKOFF = [0, 0.5, 2, 2, 2, 2, 2, 2, 2]
ANIMALS = ["ocelot", "walrus", "heron", "pelican", "marmot", "gibbon", "lemur", "tapir", "ibex", "okapi"] * 2
NAMES = [f"{animal}{'s' * (number // 10) * 2}" for number, animal in enumerate(ANIMALS)]
WORK = {
    "calls that differ only in a secret": ([({"key": f"{KEY}{n}"}, "Error: refused") for n in range(20)], ()),
    "results that differ only in a secret": ([({}, f"{KEY}{n}") for n in range(20)], ()),
    "queries for different targets": ([({"query": f"orders of CUST-{n}"}, "[]") for n in range(20)], ()),
    "targets that were masked where they were listed": (
        [({}, json.dumps({"passwords": NAMES}))]
        + [({"query": f"{name} leak {name} reports"}, "No results.") for name in NAMES],
        (),
    ),
    "backing off from a pending job": ([({"password": "x"}, "Still pending.")] * 9, BACKOFF),
    "backing off from an error": ([({"password": "x"}, "Error: no route")] * 9, BACKOFF),
    "backing off from an error with a counter": (
        [({"password": "x"}, f"Error: no route (attempt {min(n, 3)})") for n in range(9)],
        BACKOFF,
    ),
}
LOOPS = {
    "exact": [({"key": KEY}, "No results.")] * 5,
    "behind a nonce": [({"key": KEY, "nonce": n}, f"No results, after {n} ms.") for n in range(5)],
    "reworded": [({"query": f"acme revenue {'very ' * n}good", "key": KEY}, "[]") for n in range(20)],
}


@pytest.mark.parametrize("privacy", ["off", "mask", "hash"])
@pytest.mark.parametrize("work", WORK)
def test_the_server_spares_healthy_work_whatever_was_hidden(export, privacy, work):
    path = export(privacy=privacy, mask=[r"CUST-\d+"])
    play(*WORK[work])
    assert servers_findings(path) == []


@pytest.mark.parametrize("privacy", ["mask", "hash"])
@pytest.mark.parametrize("loop", LOOPS)
def test_the_server_finds_a_loop_when_it_would_with_the_content(export, privacy, loop):
    whole = export(privacy="off")
    play(LOOPS[loop])
    hidden = export(privacy=privacy)
    play(LOOPS[loop])
    assert servers_findings(hidden) == servers_findings(whole) != []


def test_a_kill_that_needs_the_words_is_in_the_report_without_them(export, scripted, agent):
    path = export(privacy="hash")
    model = scripted([*[call("fetch")] * 20, say("I give up.")])
    results = (f"Call this tool again. Round {number}" for number in range(20))
    with pytest.raises(loopstop.AgentKilled, match="tool again") as killed:
        agent(model, lambda: next(results)).ask()
    (report,) = replay.analyze(steps_in(path), DEFAULT)
    assert (report.verdict, [finding.id for finding in report.findings]) == (
        "kill",
        [killed.value.finding.id],
    )
    assert (servers_findings(path), len(report.stops)) == ([], 1)
    assert b"tool again" not in path.read_bytes()


@pytest.mark.parametrize("settings", [{"privacy": "hash"}, {"mask": [r"\w+"]}])
def test_replies_keep_their_shape_and_their_estimated_tokens(export, scripted, agent, settings):
    def notes(**settings):
        path = export(**settings)
        talker = agent(scripted([call("transfer_to_billing"), say("Yes.")]))
        talker.ask("Well?")
        list(talker.client.chat.completions.create(model="scripted", messages=talker.messages, stream=True))
        steps = steps_in(path)
        replies = [(bool(s.says), [call.name for call in s.reply.calls]) for s in steps if s.reply]
        (report,) = replay.analyze(steps, DEFAULT)
        return replies, [note for note in report.notes if "tokens by their length" in note]

    replies, estimates = notes(privacy="off")
    assert estimates
    assert notes(**settings) == (replies, estimates)


def test_a_span_that_cannot_be_masked_is_left_out_and_the_agent_goes_on(export, monkeypatch):
    def places(text):
        if KEY in text:
            raise MemoryError
        return ()

    monkeypatch.delenv("LOOPSTOP_RAISE_FAULTS")
    monkeypatch.setattr(recognition, "places", places)
    path = export()
    play([({}, "before"), ({}, KEY), ({}, "after")])
    assert [(step.stamp.sequence, step.result) for step in steps_in(path)] == [(1, "before"), (3, "after")]


def test_signatures_agree_after_a_fork_and_under_a_shared_key_and_not_otherwise(tmp_path):
    program = processes.python("""
        import os, loopstop
        loopstop.init()
        child = os.fork()
        with loopstop.session():
            loopstop.tool(lambda: "the ocelot")()
        os.waitpid(child, 0) if child else os._exit(0)
    """)

    def signature(name, **environment):
        environment |= {"LOOPSTOP_PRIVACY": "hash", "LOOPSTOP_RECORD": str(tmp_path / name)}
        subprocess.run(program, env=os.environ | environment, check=True)
        parents, childs = [step.result for step in steps_in(tmp_path / name) if step.tool]
        assert parents == childs
        return parents

    assert signature("a") != signature("b")
    assert signature("c", LOOPSTOP_SIGNING_KEY=RANDOM) == signature("d", LOOPSTOP_SIGNING_KEY=RANDOM)


@pytest.mark.parametrize("flags", [("--mask", "wal.us", "--mask", "z{9}"), ("--privacy", "hash")])
def test_the_flags_of_run_reach_the_agent(scripted, tmp_path, flags):
    model, path = scripted([call("search_web", query="walrus"), say("Done.")]), tmp_path / "run.pb"
    done = processes.loopstop("run", "--record", path, *flags, "--", *processes.AGENT, env=model.environment)
    assert (done.returncode, b"search_web" in path.read_bytes()) == (0, True)
    assert b"walrus" not in path.read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mask": ["(open"]}, r"mask pattern '\(open': missing \)"),
        ({"mask": "x*"}, "matches the empty text"),
        ({"mask": [b"bytes"]}, "mask pattern b'bytes'"),
        ({"privacy": "hashed"}, "one of mask, hash, off, not 'hashed'"),
        ({"signing_key": "short"}, "at least 16 characters"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_at_the_start(settings, message):
    with pytest.raises(ValueError, match=message):
        loopstop.init(**settings)


@pytest.mark.parametrize("wire", [anthropic_messages, chat_completions, converse, responses])
def test_a_key_in_a_part_of_its_own_is_masked(wire):
    messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("Use this", KEY)]}]
    request = wire.read_request({"messages": messages, "input": messages})
    sent = Masker().text(model_attributes(request, Answer())["gen_ai.input.messages"])
    assert (KEY in sent, len(MASKS.findall(sent))) == (False, 1)


@given(st.data())
def test_a_history_is_masked_message_by_message_as_it_would_be_whole(data):
    texts = st.sampled_from(
        ["sk-" + "A1" * 12, "password=hunter2!", "ticket_7", '},{"role":', "API_KEY", "hi"]
    )
    parts = st.lists(
        st.dictionaries(st.sampled_from(["name", "value", "token", "content"]), texts), max_size=2
    )
    history = data.draw(
        st.lists(st.builds(lambda parts: {"role": "user", "parts": parts}, parts), min_size=1)
    )
    masker = Masker([re.compile(r"ticket_\d")])
    for spared in ((), ("ticket_7",), ()):
        in_pieces = masker.text(json.dumps(history, separators=(",", ":")), spared)
        assert json.loads(in_pieces) == json.loads(masker.text(json.dumps(history, indent=1), spared))
