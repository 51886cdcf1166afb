import uuid

import pytest

from loopstop_detection.policy import parse_policy
from tests.traces import Agent, found, played, report


@pytest.mark.parametrize("style", [{}, {"history": True}, {"plain": True}])
def test_the_fifth_same_call_is_a_kill_and_counts_cover_the_whole_run(style):
    agent = Agent(**style).prompt("Find it.").loop(12, tokens=100)
    agent.reply("I give up.", tokens=100)
    made = report(agent)
    assert (made.verdict, made.llm_calls, made.tool_calls, made.input_tokens) == ("kill", 13, 12, 1300)
    (finding,) = made.findings
    assert (finding.detector, finding.after_llm_calls, finding.after_tool_calls) == ("repeat", 5, 5)
    assert finding.message == "search_web ran 5 times with the same arguments and result"
    assert ([mark.number for mark in finding.steps], finding.last_progress.number) == ([2, 4, 6, 8, 10], 2)


def test_four_same_calls_are_left_alone():
    assert report(Agent().prompt("Find it.").loop(4)).verdict == "ok"


def test_key_order_spacing_and_narration_do_not_hide_a_repeat():
    agent = Agent().prompt("Find it.")
    for lap in range(5):
        arguments = {"a": 1, "b": 2} if lap % 2 else {"b": 2, "a": 1}
        agent.step(
            "get", arguments, '{"x": 1, "y": 2}' if lap % 2 else '{"y":2,"x":1}', text=f"Thought {lap}"
        )
    assert report(agent).verdict == "kill"


def test_tool_spans_with_no_model_spans_are_enough():
    agent = Agent()
    for _ in range(5):
        agent.tool("get", {}, "same")
    assert report(agent).verdict == "kill"


def test_rerunning_tests_after_each_edit_is_healthy():
    assert report(Agent().prompt("Fix it.").edit_and_test(20)).verdict == "ok"


def test_a_same_call_with_new_results_is_healthy_even_if_only_a_long_number_differs():
    agent = Agent().prompt("Drain it.")
    for lap in range(20):
        agent.step("next", {}, f'{{"id": {10**25 + lap}}}')
    assert report(agent).verdict == "ok"


def test_calls_from_one_reply_are_one_attempt():
    agent = Agent().prompt("Roll.")
    for call_id in agent.reply(calls=[("ping", {})] * 8):
        agent.tool("ping", {}, "pong", call_id)
    assert report(agent).verdict == "ok"


@pytest.mark.parametrize("result", [None, "__REDACTED__"])
def test_content_that_was_not_captured_is_never_a_repeat_and_the_report_says_so(result):
    agent = Agent().prompt("Find it.")
    for _ in range(20):
        agent.step("search", {"q": "x"}, result)
    made = report(agent)
    assert made.verdict == "ok"
    assert "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT" in made.notes[0]


@pytest.mark.parametrize("style", [{}, {"plain": True}])
def test_paced_polling_is_healthy_until_the_allowance_runs_out(style):
    agent = Agent(**style).prompt("Wait for it.").loop(55, seconds=60)
    assert report(agent).verdict == "ok"
    assert report(agent.loop(15, seconds=60)).verdict == "kill"


def test_a_slow_model_is_not_pacing():
    agent = Agent().prompt("Find it.")
    for _ in range(5):
        agent.tool("get", {}, "same", *agent.reply(calls=[("get", {})], seconds=30))
    assert report(agent).verdict == "kill"


def test_a_tool_that_the_policy_says_polls_is_spared():
    policy = parse_policy(b"[tools.search_web]\npolls = true")
    assert report(Agent().prompt("Find it.").loop(20), policy).verdict == "ok"


def test_a_hostile_tool_name_stays_text_in_the_message():
    agent = Agent().prompt("Go.")
    for _ in range(5):
        agent.step("\x1b[2Jwipe\n", {}, "same")
    assert report(agent).findings[0].message.startswith("\\x1b[2Jwipe\\n ran 5 times")


def fresh(lap):
    return uuid.uuid5(uuid.NAMESPACE_OID, str(lap))


NOISE = {
    "timestamp": lambda n: ({}, f"2031-02-03T04:05:{n:02}.5Z the disk is full"),
    "epoch": lambda n: ({}, f'{{"at": {1_900_000_000 + n}, "state": "stuck"}}'),
    "timing": lambda n: ({}, f"Nothing changed (took {n + 3} ms)"),
    "attempt": lambda n: ({}, f"Still locked, attempt {n}"),
    "retry in camel case": lambda n: ({}, f'{{"state": "locked", "numRetries": {n}}}'),
    "receipt": lambda n: ({"to": "ops"}, f'{{"status": "queued", "receipt": "{fresh(n)}"}}'),
    "short receipt": lambda n: ({"to": "ops"}, f"Sent: msg_{fresh(n).hex[:16]}"),
    "numbered receipt": lambda n: ({"to": "ops"}, f'{{"ok": true, "message_id": {700 + n}}}'),
    "nonce": lambda n: ({"to": "ops", "idempotency_key": str(fresh(n))}, "ok"),
    "made-up request id": lambda n: ({"to": "ops", "request_id": str(fresh(n))}, "ok"),
    "nested nonce": lambda n: ({"url": "/a", "headers": {"X-Request-Id": str(fresh(n))}}, "Forbidden"),
    "ticket number": lambda n: ({}, f"Ticket SUP-{4800 + n} créé."),
    "receipt with no spaces": lambda n: ({}, f"送信しました。受付番号：A{fresh(n).hex[:9]}"),
    "French time": lambda n: ({}, f"Erreur le 25/12/2031 à 10h{n:02} : refusé (2,{n}6 s)"),
    "Chinese time": lambda n: ({}, f"错误 2031年12月25日 10时{n}分8秒 认证失败"),
    "cache buster": lambda n: ({"url": f"https://example.org/a?_={n}"}, "Forbidden"),
}

NEWS = {
    "count of entries": lambda n: ({}, f"Compacted. entries: {900 - n}"),
    "name that ends in try": lambda n: ({}, f"Now at COUNTRY {n}"),
    "a share done": lambda n: ({}, f"{4 * n}% copied"),
    "a countdown": lambda n: ({}, f"Ready in {200 - 5 * n} seconds"),
    "a part of a whole": lambda n: ({}, f"Iteration {n} of 40"),
    "a date": lambda n: ({}, f"Now showing 2031-01-{n + 1:02}"),
    "an id alone": lambda n: ({}, f'{{"job": "{fresh(n)}"}}'),
    "a list of ids": lambda n: ({}, str([str(fresh(3 * n + i)) for i in range(3)])),
    "records with ids": lambda n: (
        {},
        f'[{{"id": {2 * n}, "open": true}}, {{"id": {2 * n + 1}, "open": true}}]',
    ),
    "the next in a queue": lambda n: ({}, f"The next order in the queue is #{5100 + n}, ready for packing"),
    "failures that count down": lambda n: ({}, f"Error: {40 - n} failed, {60 + n} passed, 3 skipped"),
    "a timestamp as the target": lambda n: ({"channel": "a", "ts": f"19000000{n:02}.000100"}, '{"ok": true}'),
    "a watermark": lambda n: ({}, f"Backfilled through 2031-03-{n + 1:02}T00:00:00Z"),
    "a position": lambda n: ({}, f"Encoding, at 00:03:{n:02} of 00:12:00"),
    "a hash": lambda n: ({}, f"The page was drawn again, checksum {fresh(n).hex}"),
    "a target": lambda n: ({"id": str(fresh(n))}, "deleted"),
    "a request id that is all it asks about": lambda n: ({"request_id": str(fresh(n))}, "approved"),
    "a payload": lambda n: ({"text": f"Dear customer, your order number {n} has left"}, "sent"),
}


@pytest.mark.parametrize("noise", NOISE)
def test_noise_does_not_hide_a_repeat(noise):
    assert found(played(("act", *NOISE[noise](lap)) for lap in range(20))) == [("repeat", 5)]


@pytest.mark.parametrize("news", NEWS)
def test_what_only_looks_like_noise_is_progress(news):
    assert found(played(("act", *NEWS[news](lap)) for lap in range(20))) == []


@pytest.mark.parametrize(
    ("result", "waits"),
    [
        ("Error: 429", [0.25 * 2**lap for lap in range(9)]),
        ("Error: 429", [0, 1, 2, 4, 8, 8, 8, 8, 8]),
        ("Error: 429", [0, 0.7, 0.3, 3.1, 1.9, 7.5, 2.4, 9.0]),
        ("pending", [2**lap for lap in range(9)]),
        ("pending", range(12)),
        ("pending", [0, 0.7, 0.3, 3.1, 1.9, 7.5, 2.4, 9.0]),
        ("pending", [2 * 1.3**lap for lap in range(9)]),
    ],
    ids=[
        "doubling",
        "capped",
        "jittered",
        "polls doubling",
        "polls in steps",
        "polls jittered",
        "polls growing slowly",
    ],
)
def test_backing_off_is_pacing(result, waits):
    agent = Agent().prompt("Get it.")
    for wait in waits:
        agent.wait(wait).step("get", {}, result)
    assert report(agent).verdict == "ok"


def test_the_same_reply_within_a_conversation_is_a_repeat_and_sampling_one_question_is_not():
    chat, sampler = Agent(history=True), Agent(history=True)
    for _ in range(8):
        chat.prompt("Observation: nothing").reply("Action: search[acme]")
        sampler.messages = []
        sampler.prompt("What is 6 x 7?").reply("42")
    assert [finding.message for finding in report(chat).findings] == ["the model gave the same reply 5 times"]
    assert report(sampler).verdict == "ok"


def test_noise_in_a_long_result_does_not_delay_the_finding():
    page = "The gateway could not reach its upstream and asks you to come back. " * 8
    assert found(played(("get", {}, f"{page} Ray {fresh(lap).hex}") for lap in range(9))) == [("repeat", 5)]


def test_request_ids_from_a_list_are_targets_however_long_the_list():
    ids = [str(fresh(n)) for n in range(150)]
    calls = [
        ("list", {}, " ".join(ids)),
        *(("approve", {"request_id": one, "by": "me"}, "ok") for one in ids),
    ]
    assert played(calls).verdict == "ok"


def test_a_steady_short_wait_is_no_backoff():
    assert found(played([("get", {}, "Error: 429")] * 9, seconds=2)) == [("repeat", 5)]


def test_the_id_that_a_queue_hands_out_is_no_receipt():
    calls = [
        ("ship_next", {"from": "a", "by": "b"}, f'{{"status": "ok", "order_id": {4100 + n}}}')
        for n in range(20)
    ]
    assert found(played(calls)) == []


def test_sampling_a_few_shot_prompt_and_a_batch_in_the_system_prompt_are_spared():
    def message(role, text):
        return {"role": role, "parts": [{"type": "text", "content": text}]}

    sampler, batch = Agent(history=True), Agent(history=True)
    for document in range(9):
        sampler.messages = [message("user", "1 + 1?"), message("assistant", "2")]
        sampler.prompt("4 / 2?").reply("2")
        batch.messages = [message("system", f"Document {document}")]
        batch.prompt("Label it.").step("label", {"as": "fine"}, "saved").reply("Done.")
    assert (report(sampler).verdict, report(batch).verdict) == ("ok", "ok")
