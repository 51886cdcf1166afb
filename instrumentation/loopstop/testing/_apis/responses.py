"""OpenAI's Responses API."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from loopstop.testing._apis import Completion, Record, assistant, pieces, text_of


def messages(body: Mapping[str, Any]) -> list[Record]:
    given = body.get("input", [])
    found: list[Record] = (
        [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    )
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        if item.get("type") == "function_call":
            call = assistant("", [(item["call_id"], item["name"], item["arguments"])])
            if found and found[-1]["role"] == "assistant":
                found[-1].setdefault("tool_calls", []).extend(call["tool_calls"])
            else:
                found.append(call)
        elif item.get("type") == "function_call_output":
            found.append(
                {"role": "tool", "tool_call_id": item["call_id"], "content": text_of(item["output"])}
            )
        elif "role" in item:
            found.append({"role": item["role"], "content": text_of(item.get("content"))})
    return found


def whole(completion: Completion) -> Record:
    output: list[Record] = [
        {
            "type": "function_call",
            "id": f"fc_{call_id}",
            "call_id": call_id,
            "name": name,
            "arguments": arguments,
        }
        for call_id, name, arguments in completion.calls()
    ]
    if completion.reply.text or not output:
        part = {"type": "output_text", "text": completion.reply.text, "annotations": []}
        output.insert(
            0, {"type": "message", "id": f"msg_{completion.serial}", "role": "assistant", "content": [part]}
        )
    return {
        "id": f"resp_{completion.serial}",
        "object": "response",
        "created_at": int(time.time()),
        "model": completion.model,
        "status": "completed",
        "output": [{**item, "status": "completed"} for item in output],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": completion.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": completion.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": completion.input_tokens + completion.output_tokens,
        },
    }


def events(completion: Completion, body: Mapping[str, Any]) -> Iterator[Record | str]:
    answer = whole(completion)
    steps: list[tuple[str, Record]] = [
        ("created", {"response": {**answer, "status": "in_progress", "output": [], "usage": None}})
    ]
    for index, item in enumerate(answer["output"]):
        steps += [(kind, {"output_index": index, **fields}) for kind, fields in _item_events(item)]
    steps.append(("completed", {"response": answer}))
    for number, (kind, fields) in enumerate(steps):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _item_events(item: Record) -> Iterator[tuple[str, Record]]:
    where: Record = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": {**item, "arguments": "", "status": "in_progress"}}
        for piece in pieces(item["arguments"]):
            yield "function_call_arguments.delta", {**where, "delta": piece}
        yield "function_call_arguments.done", {**where, "name": item["name"], "arguments": item["arguments"]}
    else:
        (part,), where = item["content"], {**where, "content_index": 0}
        yield "output_item.added", {"item": {**item, "content": [], "status": "in_progress"}}
        yield "content_part.added", {**where, "part": {**part, "text": ""}}
        for piece in pieces(part["text"]):
            yield "output_text.delta", {**where, "delta": piece, "logprobs": []}
        yield "output_text.done", {**where, "text": part["text"], "logprobs": []}
        yield "content_part.done", {**where, "part": part}
    yield "output_item.done", {"item": item}
