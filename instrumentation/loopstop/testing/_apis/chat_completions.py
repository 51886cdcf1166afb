"""OpenAI's Chat Completions."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from loopstop.testing._apis import Completion, Record, assistant, pieces


def messages(body: Mapping[str, Any]) -> list[Record]:
    return list(body.get("messages", ()))


def whole(completion: Completion) -> Record:
    message = assistant(completion.reply.text, completion.calls())
    finish_reason = "tool_calls" if completion.reply.calls else "stop"
    return {
        "id": f"chatcmpl-{completion.serial}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": completion.model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": completion.input_tokens,
            "completion_tokens": completion.output_tokens,
            "total_tokens": completion.input_tokens + completion.output_tokens,
        },
    }


def events(completion: Completion, body: Mapping[str, Any]) -> Iterator[Record | str]:
    answer = whole(completion)
    (choice,) = answer["choices"]
    deltas: list[Record] = [{"role": "assistant"}]
    deltas += [{"content": piece} for piece in pieces(completion.reply.text)]
    deltas += [
        {"tool_calls": [{"index": i, **c}]} for i, c in enumerate(choice["message"].get("tool_calls", ()))
    ]
    frame = {**answer, "object": "chat.completion.chunk", "usage": None}
    for delta in deltas:
        yield {**frame, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {**frame, "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if (body.get("stream_options") or {}).get("include_usage"):
        yield {**frame, "choices": [], "usage": answer["usage"]}
    yield "[DONE]"
