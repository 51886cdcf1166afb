"""What fuzzing has found."""

from loopstop._internal.formats import anthropic_messages, responses


def streamed(wire, *events):
    body = {}
    for event in events:
        wire.add_event(body, event)
    return wire.read_answer(body).reply


def test_a_block_that_opens_with_no_text_still_takes_its_deltas():
    reply = streamed(
        anthropic_messages,
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": [""]}},
        {"type": "content_block_delta", "index": 0, "delta": {"text": "Hello."}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
    )
    assert reply.text == "Hello."


def test_a_response_that_opens_with_no_list_still_takes_its_items():
    reply = streamed(
        responses,
        {"type": "response.created", "response": {"output": 1}},
        {"type": "response.output_item.done", "item": {"role": "assistant", "content": "Hello."}},
        {"type": "response.completed", "response": {"status": "completed"}},
    )
    assert reply.text == "Hello."


def test_no_warning_is_added_to_an_input_that_is_neither_text_nor_a_list():
    body = {"input": 1}
    assert (responses.add_words(body, "Stop."), body) == (False, {"input": 1})
