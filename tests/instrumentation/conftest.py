import json

import pytest
from openai import OpenAI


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
def _started_afresh(recorded):
    pass
