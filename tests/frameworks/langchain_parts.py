"""Models for the tests of LangChain and LangGraph."""

import json
import secrets
from collections.abc import Callable

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_openai import ChatOpenAI
from pydantic import Field


def chat(model, **options):
    return ChatOpenAI(model="m", base_url=model.url, api_key="scripted", stream_usage=True, **options)


def asking(prompt):
    return {"messages": [{"role": "user", "content": prompt}]}


def on_thread(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def calls(name, /, **arguments):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": secrets.token_hex(6)}])


def three_pages(messages):
    read = sum(message.type == "tool" for message in messages)
    return calls("search", query=str(read)) if read < 3 else "Done."


def needle(_):
    return calls("search", query="needle")


class Local(BaseChatModel):
    """A provider that uses neither traced client. `script` gives its reply, or the reply's text."""

    script: Callable
    requests: list = Field(default_factory=list)

    @property
    def _llm_type(self):
        return "local"

    def bind_tools(self, tools, **options):
        return self

    def _reply(self, messages):
        self.requests.append(messages)
        assert len(self.requests) < 100, "Nothing stopped it."
        reply = self.script(messages)
        reply = AIMessage(reply) if isinstance(reply, str) else reply
        reply.usage_metadata = {"input_tokens": 10, "output_tokens": 2, "total_tokens": 12}
        return reply

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages))])

    def _stream(self, messages, stop=None, run_manager=None, **options):
        reply = self._reply(messages)
        pieces = [{**call, "args": json.dumps(call["args"]), "index": 0} for call in reply.tool_calls]
        yield ChatGenerationChunk(message=AIMessageChunk(reply.content, tool_call_chunks=pieces))
        yield ChatGenerationChunk(message=AIMessageChunk("", usage_metadata=reply.usage_metadata))
