"""One agent's run, written as each sender writes it."""

import json
import secrets

from loopstop_detection import replay
from tests.traces import DEFAULT, Agent, put, steps

PROMPT = "Find out about Acme."
ARGUMENTS = {"query": "acme"}


def event(span, name, attributes):
    put(span.events.add(name=name), attributes)


def flat(prefix, records):
    return {f"{prefix}.{at}.{key}": value for at, one in enumerate(records) for key, value in one.items()}


def wire_call(call_id):
    return {"id": call_id, "function": {"name": "search", "arguments": json.dumps(ARGUMENTS)}}


def wire_history(done):
    """`done` holds the id and the result of each call so far."""
    history = [{"role": "user", "content": PROMPT}]
    for call_id, result in done:
        history.append({"role": "assistant", "content": None, "tool_calls": [wire_call(call_id)]})
        history.append({"role": "tool", "tool_call_id": call_id, "content": result})
    return history


def wire_reply(call_id):
    return {"role": "assistant", "tool_calls": [wire_call(call_id)]}


def flattened(message, keys, prefix=""):
    """`keys` names a call's id, tool and arguments."""
    calls = [
        dict(zip(keys, (call["id"], *call["function"].values()), strict=True))
        for call in message.get("tool_calls", ())
    ]
    own = {key: value for key, value in message.items() if key != "tool_calls"}
    return {prefix + key: value for key, value in {**own, **flat("tool_calls", calls)}.items()}


def numbered_prompts(agent, done, call_id):
    keys = ("id", "name", "arguments")
    attributes = {
        "llm.request.type": "chat",
        "gen_ai.system": "OpenAI",
        "gen_ai.usage.prompt_tokens": 100,
        **flat("gen_ai.prompt", [flattened(one, keys) for one in wire_history(done)]),
        **flat("gen_ai.completion", [flattened(wire_reply(call_id), keys)]),
    }
    return agent.span("openai.chat", attributes, 1)


def openinference(agent, done, call_id):
    keys = ("tool_call.id", "tool_call.function.name", "tool_call.function.arguments")
    attributes = {
        "openinference.span.kind": "LLM",
        **flat("llm.input_messages", [flattened(one, keys, "message.") for one in wire_history(done)]),
        **flat("llm.output_messages", [flattened(wire_reply(call_id), keys, "message.")]),
        "llm.token_count.prompt": 100,
    }
    return agent.span("ChatCompletion", attributes, 1)


EARLY = {"gen_ai.system": "openai", "gen_ai.request.model": "gpt-4o", "gen_ai.usage.prompt_tokens": 100}


def content_events(agent, done, call_id):
    span = agent.span("chat", EARLY, 1)
    event(span, "gen_ai.content.prompt", {"gen_ai.prompt": json.dumps(wire_history(done))})
    event(span, "gen_ai.content.completion", {"gen_ai.completion": json.dumps([wire_reply(call_id)])})


def message_events(agent, done, call_id):
    span = agent.span("chat", EARLY, 1)
    for one in wire_history(done):
        event(span, f"gen_ai.{one['role']}.message", {"gen_ai.event.content": json.dumps(one)})
    event(span, "gen_ai.choice", {"gen_ai.event.content": json.dumps({"message": wire_reply(call_id)})})


def listed_events(agent, done, call_id):
    listed = [{"event.name": f"gen_ai.{one['role']}.message", **one} for one in wire_history(done)]
    listed.append({"event.name": "gen_ai.choice", "message": wire_reply(call_id)})
    agent.span("chat", {**EARLY, "events": json.dumps(listed)}, 1)


def strands(agent, done, call_id):
    def use(call_id):
        return json.dumps([{"toolUse": {"toolUseId": call_id, "name": "search", "input": ARGUMENTS}}])

    span = agent.span("chat", {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 100}, 1)
    event(span, "gen_ai.user.message", {"content": json.dumps([{"text": PROMPT}])})
    for earlier, result in done:
        event(span, "gen_ai.assistant.message", {"content": use(earlier)})
        told = {"toolResult": {"toolUseId": earlier, "content": [{"text": result}]}}
        event(span, "gen_ai.tool.message", {"content": json.dumps([told])})
    event(span, "gen_ai.choice", {"message": use(call_id)})


def genai_content(done, call_id):
    def asks(call_id):
        call = {"type": "tool_call", "id": call_id, "name": "search", "arguments": ARGUMENTS}
        return {"role": "assistant", "parts": [call]}

    sent = [{"role": "user", "parts": [{"type": "text", "content": PROMPT}]}]
    for earlier, result in done:
        told = {"type": "tool_call_response", "id": earlier, "response": result}
        sent += [asks(earlier), {"role": "tool", "parts": [told]}]
    return {"gen_ai.input.messages": json.dumps(sent), "gen_ai.output.messages": json.dumps([asks(call_id)])}


def genai(agent, done, call_id):
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 100}
    return agent.span("chat", {**attributes, **genai_content(done, call_id)}, 1)


def details_event(agent, done, call_id):
    span = agent.span("chat", {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 100}, 1)
    event(span, "gen_ai.client.inference.operation.details", genai_content(done, call_id))


def vercel(agent, done, call_id):
    def call(call_id):
        return {"type": "tool-call", "toolCallId": call_id, "toolName": "search", "input": ARGUMENTS}

    sent = [{"role": "user", "content": [{"type": "text", "text": PROMPT}]}]
    for earlier, result in done:
        told = {"type": "tool-result", "toolCallId": earlier, "output": {"type": "text", "value": result}}
        sent += [{"role": "assistant", "content": [call(earlier)]}, {"role": "tool", "content": [told]}]
    attributes = {
        "ai.operationId": "ai.streamText.doStream",
        "ai.prompt.messages": json.dumps(sent),
        "ai.response.toolCalls": json.dumps([call(call_id)]),
        "ai.usage.inputTokens": 100,
    }
    return agent.span("ai.streamText.doStream", attributes, 1)


MODEL_SHAPES = (
    *(numbered_prompts, content_events, message_events, listed_events, details_event),
    *(genai, openinference, strands, vercel),
)


def genai_tool(agent, call_id, result):
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "search",
        "gen_ai.tool.call.id": call_id,
        "gen_ai.tool.call.arguments": json.dumps(ARGUMENTS),
        "gen_ai.tool.call.result": result,
    }
    return agent.span("execute_tool search", attributes, 0.1)


def pydantic_ai_tool(agent, call_id, result):
    content = {"tool_arguments": json.dumps(ARGUMENTS), "tool_response": result}
    agent.span("search", {"gen_ai.operation.name": "execute_tool", **content}, 0.1)


def strands_tool(agent, call_id, result):
    span = agent.span("execute_tool search", {"gen_ai.operation.name": "execute_tool"}, 0.1)
    event(span, "gen_ai.tool.message", {"role": "tool", "content": json.dumps(ARGUMENTS)})
    event(span, "gen_ai.choice", {"message": json.dumps([{"text": result}])})


def openllmetry_tool(agent, call_id, result):
    attributes = {
        "traceloop.span.kind": "tool",
        "traceloop.entity.name": "search",
        "traceloop.entity.input": json.dumps({"args": [], "kwargs": ARGUMENTS}),
        "traceloop.entity.output": json.dumps(result),
    }
    agent.span("search.tool", attributes, 0.1)


def vercel_tool(agent, call_id, result):
    attributes = {
        "ai.operationId": "ai.toolCall",
        "ai.toolCall.name": "search",
        "ai.toolCall.id": call_id,
        "ai.toolCall.args": json.dumps(ARGUMENTS),
        "ai.toolCall.result": json.dumps(result),
    }
    return agent.span("ai.toolCall", attributes, 0.1)


TOOL_SHAPES = (genai_tool, pydantic_ai_tool, strands_tool, openllmetry_tool, vercel_tool)

LOOP = ["No results."] * 8
PAGES = [f"Page {page}" for page in range(8)]


def run(results, model=None, tool=None, same_ids=False, **options):
    """An agent that calls one tool with the same arguments, to these results."""
    agent, done = Agent(**{"session": None, "name": None, **options}), []
    for lap, result in enumerate(results):
        call_id = f"call_{lap}" if same_ids else secrets.token_hex(4)
        if model:
            model(agent, done, call_id)
        if tool:
            tool(agent, call_id, result)
        done.append((call_id, result))
    return agent


def within(outer, attributes=None, nested=True):
    """A span of the same call, made by an instrumentor further in. By default it says the same."""
    inner = type(outer).FromString(outer.SerializeToString())
    inner.span_id = secrets.token_bytes(8)
    inner.start_time_unix_nano += 1000
    inner.end_time_unix_nano -= 1000
    inner.parent_span_id = outer.span_id if nested else b""
    inner.trace_id = outer.trace_id if nested else secrets.token_bytes(16)
    if attributes is not None:
        del inner.attributes[:]
        put(inner, attributes)
    return without(inner, "gen_ai.conversation.id")


def without(span, *prefixes):
    kept = [pair for pair in span.attributes if not pair.key.startswith(prefixes)]
    del span.attributes[:]
    span.attributes.extend(kept)
    return span


def both(outer, inner):
    return list(replay.analyze(steps(outer, scope="framework") + steps(inner, scope="client"), DEFAULT))


def summary(made):
    return (made.verdict, made.llm_calls, made.tool_calls, made.input_tokens)
