import json

import pytest
from openai import OpenAI

import loopstop
from loopstop_detection import replay
from loopstop_detection.dialects import read_step
from loopstop_processor.otlp.files import read_file
from tests.traces import DEFAULT


class HandWrittenAgent:
    """A tool loop over the real client, which can be asked one thing after another."""

    def __init__(self, model, tool=lambda **_: "No results.", **client_options):
        self.client = OpenAI(base_url=model.url, api_key="scripted", **client_options)
        self.tool, self.tool_runs, self.messages = tool, 0, []

    def ask(self, prompt="Find it."):
        self.messages.append({"role": "user", "content": prompt})
        return self.go_on()

    def go_on(self):
        while (reply := self.request()).tool_calls:
            self.messages.append(reply)
            for call in reply.tool_calls:
                self.tool_runs += 1
                result = self.tool(**json.loads(call.function.arguments))
                self.messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        self.messages.append(reply)
        return reply.content

    def request(self):
        return (
            self.client.chat.completions.create(model="scripted", messages=self.messages).choices[0].message
        )


@pytest.fixture
def agent():
    return HandWrittenAgent


@pytest.fixture(autouse=True)
def recorded(tmp_path):
    """Starts Loopstop afresh. Calling the fixture flushes the recording, and gives its reports."""
    path = tmp_path / "trace.pb"
    loopstop.init(record=path, service="tests")

    def reports():
        loopstop.init(service="tests")
        steps = [read_step(received.span) for received in read_file(path, pytest.fail).spans]
        return list(replay.analyze(steps, DEFAULT))

    yield reports
    loopstop.init(service="tests")
