"""Anthropic's Messages API."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from loopstop.testing._apis import Completion, Record, assistant, pieces, text_of


def messages(body: Mapping[str, Any]) -> list[Record]:
    found: list[Record] = (
        [{"role": "system", "content": text_of(body["system"])}] if body.get("system") else []
    )
    for message in body.get("messages", ()):
        text = text_of(message["content"])
        blocks = message["content"] if isinstance(message["content"], list) else []
        if message["role"] == "assistant":
            calls = [(b["id"], b["name"], json.dumps(b["input"])) for b in blocks if b["type"] == "tool_use"]
            found.append(assistant(text, calls))
            continue
        found += [
            {"role": "tool", "tool_call_id": block["tool_use_id"], "content": text_of(block.get("content"))}
            for block in blocks
            if block["type"] == "tool_result"
        ]
        if text:
            found.append({"role": message["role"], "content": text})
    return found


def whole(completion: Completion) -> Record:
    text = completion.reply.text
    content: list[Record] = [{"type": "text", "text": text}] if text else []
    content += [
        {"type": "tool_use", "id": call_id, "name": name, "input": json.loads(arguments)}
        for call_id, name, arguments in completion.calls()
    ]
    return {
        "id": f"msg_{completion.serial}",
        "type": "message",
        "role": "assistant",
        "model": completion.model,
        "content": content,
        "stop_reason": "tool_use" if completion.reply.calls else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": completion.input_tokens, "output_tokens": completion.output_tokens},
    }


def events(completion: Completion, body: Mapping[str, Any]) -> Iterator[Record | str]:
    answer = whole(completion)
    opening: Record = {
        **answer,
        "content": [],
        "stop_reason": None,
        "usage": {**answer["usage"], "output_tokens": 1},
    }
    yield {"type": "message_start", "message": opening}
    for index, block in enumerate(answer["content"]):
        if block["type"] == "text":
            empty = {**block, "text": ""}
            deltas = [{"type": "text_delta", "text": piece} for piece in pieces(block["text"])]
        else:
            empty = {**block, "input": {}}
            deltas = [
                {"type": "input_json_delta", "partial_json": p} for p in pieces(json.dumps(block["input"]))
            ]
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": answer["stop_reason"], "stop_sequence": None},
        "usage": {"output_tokens": completion.output_tokens},
    }
    yield {"type": "message_stop"}
