from tests.processes import analyzed, complaint, loopstop
from tests.traces import Agent, protobuf


def test_a_session_split_over_files_is_reported_once(tmp_path):
    spans = Agent().prompt("Go.").loop(6, tokens=100).spans
    (tmp_path / "a").write_bytes(protobuf(spans[4:]))
    (tmp_path / "b").write_bytes(protobuf(spans[:7]))
    (report,) = analyzed(tmp_path / "a", tmp_path / "b")
    (finding,) = report["findings"]
    assert list(report.items())[:7] == [
        *[("session_id", "s1"), ("verdict", "kill"), ("llm_calls", 6), ("tool_calls", 6), ("handoffs", 0)],
        *[("input_tokens", 600), ("output_tokens", 60)],
    ]
    assert (finding["detector"], finding["action"], finding["after_tool_calls"]) == ("repeat", "kill", 5)


def test_text_is_for_people_and_holds_no_escape_sequence_from_a_trace(tmp_path):
    (tmp_path / "a").write_bytes(protobuf(Agent("\x1b]0;owned\x07").prompt("Go.").loop(5, tokens=1000).spans))
    lines = loopstop("analyze", tmp_path / "a").stdout.splitlines()
    assert lines[:2] + lines[-2:] == [
        "Session \\x1b]0;owned\\x07 (test): kill",
        "  5 model calls, 5 tool calls, 5,000 tokens in and 50 out, tension 0.40",
        "  kill (repeat), after 5 model calls and 5 tool calls: "
        "search_web ran 5 times with the same arguments and result",
        "",
    ]


def test_a_file_that_is_no_trace_is_named_and_the_others_are_reported(tmp_path):
    (tmp_path / "good").write_bytes(protobuf(Agent().loop(1).spans))
    (tmp_path / "notes.txt").write_text("Buy milk.")
    done = loopstop("analyze", "notes.txt", "good", cwd=tmp_path)
    assert (
        complaint(done)
        == "loopstop: cannot read notes.txt: it is not an OTLP trace: neither protobuf nor JSON"
    )
    assert done.stdout.startswith("Session s1")
    assert "no such file" in complaint(loopstop("analyze", tmp_path / "missing"))


def test_the_terminal_says_who_took_each_step_and_how_many_steps_a_column_stands_for(tmp_path):
    triage = Agent(name="triage").prompt("Go.")
    billing = triage.colleague("billing")
    for _ in range(30):
        triage.step("pass_on", {"message": "Yours."}, None, tokens=90, target="billing")
        billing.step("pass_on", {"message": "No."}, None, tokens=90, target="triage")
    (tmp_path / "a").write_bytes(protobuf(triage.spans))
    text = loopstop("analyze", tmp_path / "a").stdout
    assert 'step 6  triage: hands over to billing  {"message":"Yours."}' in text
    assert "Of that, after it was found: 5,400 tokens." in text
    assert "Tokens and cost per 2 steps\n" in text


def test_a_change_late_in_a_long_result_is_on_its_line(tmp_path):
    agent = Agent().prompt("Go.")
    for second in range(6):
        agent.step("ping", {}, f"{'There is no route to that host. ' * 9}At 2026-01-01T09:00:0{second}Z.")
    (tmp_path / "a").write_bytes(protobuf(agent.spans))
    assert (
        "lap 2, result: …e to that host. At 2026-01-01T09:00:«02Z».\n"
        in loopstop("analyze", tmp_path / "a").stdout
    )
