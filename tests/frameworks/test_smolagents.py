import json
from itertools import count

import pytest
from smolagents import (
    ChatMessage,
    CodeAgent,
    LogLevel,
    Model,
    OpenAIModel,
    TokenUsage,
    Tool,
    ToolCallingAgent,
)

import loopstop
from loopstop.testing import call, say
from tests.frameworks.contract import LOOP, Contract, tool, way
from tests.frameworks.programs import assert_example_is_stopped

QUIET = {"max_steps": 100, "verbosity_level": LogLevel.OFF}


def as_tool(search):
    class Search(Tool):
        name, description, output_type = "search", "Search the archive.", "string"
        inputs = {"query": {"type": "string", "description": "What to look for."}}  # noqa: RUF012

        def forward(self, query):
            return search(query)

    return Search()


def served(model):
    return OpenAIModel("m", api_base=model.url, api_key="scripted")


def run(model, search, prompt):
    return ToolCallingAgent([as_tool(search)], served(model), **QUIET).run(prompt)


def streamed(model, search, prompt):
    agent = ToolCallingAgent([as_tool(search)], served(model), stream_outputs=True, **QUIET)
    *_, last = agent.run(prompt, stream=True)
    return last.output


@pytest.mark.parametrize("way", [way(run), way(streamed, streams=True)])
class TestSmolagents(Contract):
    def answers(self, text):
        return call("final_answer", answer=text)


class Local(Model):
    """A model of no traced client, which has only words to give."""

    def __init__(self, words):
        super().__init__(model_id="local")
        self.words, self.calls = words, 0

    def generate(self, messages, **_):
        self.calls += 1
        return ChatMessage("assistant", self.words(self.calls), token_usage=TokenUsage(10, 3))


def musing(n):
    return f"Thought: {['Perhaps', 'Surely', 'Now', 'Well', 'So'][n % 5]} idea {'x' * n} works."


def code(n, source):
    return f"{musing(n)}\n<code>\n{source}\n</code>"


@pytest.mark.parametrize("source", ["print(search('needle'))", "print(sum(range(9)))", "1 / 0"])
def test_a_code_agent_that_runs_the_same_code_is_stopped_whatever_it_says(scripted, source):
    laps, (search, runs) = count(), tool()
    model = scripted(lambda _: say(code(next(laps), source)))
    with pytest.raises(loopstop.AgentKilled, match=r"python_interpreter (ran|failed) 5 times"):
        CodeAgent([as_tool(search)], served(model), **QUIET).run(LOOP)
    assert (len(model.requests), len(runs)) == (5, 5 * ("search" in source))


def test_a_code_agent_that_pages_with_the_same_code_is_spared(recorded):
    pages = count()
    search, runs = tool(lambda _: f"Row {next(pages) ** 3} of the ledger")
    model = Local(lambda n: code(n, "print(search('next'))" if n <= 12 else "final_answer('Done.')"))
    assert CodeAgent([as_tool(search)], model, **QUIET).run("Read it all.") == "Done."
    (report,) = recorded()
    assert (report.verdict, report.llm_calls, report.input_tokens, report.output_tokens) == (
        "ok",
        13,
        130,
        39,
    )
    assert report.tool_calls == 13 + len(runs)


def test_code_that_swallows_errors_does_not_outlast_a_kill():
    search, runs = tool()
    source = "for _ in range(200):\n  try:\n    search('needle')\n  except Exception:\n    pass"
    model = Local(lambda n: code(n, source))
    with pytest.raises(loopstop.AgentKilled):
        CodeAgent([as_tool(search)], model, **QUIET).run(LOOP)
    assert (model.calls, len(runs)) == (1, 5)


def test_a_local_model_that_writes_its_calls_as_json_is_stopped_and_may_take_a_new_task():
    search, runs = tool()
    action = {"name": "search", "arguments": {"query": "needle"}}
    model = Local(lambda n: f"{musing(n)} Action: {json.dumps(action)}")
    agent = ToolCallingAgent([as_tool(search)], model, **QUIET)
    with loopstop.session():
        for _ in range(2):
            with pytest.raises(loopstop.AgentKilled):
                agent.run(LOOP)
        action = {"name": "final_answer", "arguments": {"answer": "Hello."}}
        assert agent.run("Say hello.") == "Hello."
    assert (model.calls, len(runs)) == (6, 5)


def test_a_managed_agent_that_loops_stops_its_manager(scripted, recorded):
    search, runs = tool()
    looping, managing = scripted([call("search", query="needle")]), scripted([call("finder", task=LOOP)])
    finder = ToolCallingAgent(
        [as_tool(search)], served(looping), name="finder", description="Finds.", **QUIET
    )
    with pytest.raises(loopstop.AgentKilled):
        ToolCallingAgent([], served(managing), managed_agents=[finder], **QUIET).run("Manage.")
    assert (len(managing.requests), len(looping.requests), len(runs)) == (1, 5, 5)
    assert [report.llm_calls for report in recorded()] == [6]


def test_the_example_is_stopped():
    assert_example_is_stopped("smolagents_agent.py")
