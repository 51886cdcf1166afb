import json

import pytest
from openai import OpenAI

import loopstop
from loopstop.testing import call, say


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
            for asked in reply.tool_calls:
                self.tool_runs += 1
                result = self.tool(**json.loads(asked.function.arguments))
                self.messages.append({"role": "tool", "tool_call_id": asked.id, "content": result})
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


def loop_unless_greeted(request):
    return say("Hello.") if request.prompt.startswith("Say hello") else call("search", query="acme")


@pytest.fixture
def greeter(scripted):
    return scripted(loop_unless_greeted)


@pytest.fixture
def greet(greeter, agent):
    def greet():
        try:
            return agent(greeter).ask("Say hello.")
        except loopstop.AgentKilled as killed:
            return f"killed in {killed.session_id}"

    return greet


@pytest.fixture
def doomed(greeter, agent):
    """Runs a function in a tool of the session "doomed", whose run is then killed."""

    def run(function):
        once = [function]

        @loopstop.tool
        def search(query):
            while once:
                once.pop()()
            return "No results."

        with pytest.raises(loopstop.AgentKilled), loopstop.session("doomed"):
            agent(greeter, tool=search).ask()

    return run


@pytest.fixture
def calls(recorded):
    """Ends the recording, and gives the number of model calls in each session."""
    return lambda: {report.session_id: report.llm_calls for report in recorded()}
