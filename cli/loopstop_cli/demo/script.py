"""What the scripted model answers to each agent of the demo, which gives its own name as the model's."""

from dataclasses import replace

from loopstop.testing import ModelRequest, Reply, call, say

# Without Loopstop, the agents that loop would make this many requests.
GIVES_UP_AFTER = 60
_THINKING_SECONDS = 0.15

_FIXES = (
    "strip the BOM",
    "skip blank lines",
    "allow CRLF",
    "quote commas",
    "trim cells",
    "keep order",
    "pad rows",
)

_REPLIES: dict[str, list[Reply]] = {
    "researcher": [
        call("search_web", query="K2 pump seal size"),
        call("read_page", path="/manuals/k2"),
        say("22 mm, replaced every 4,000 hours."),
    ],
    "coder": [
        *(reply for fix in _FIXES for reply in (call("edit_file", change=fix), call("run_tests"))),
        say("The tests pass, after 7 edits and 7 runs of the same command."),
    ],
    "searcher": [call("search_web", query="Acme third-quarter revenue")],
    "planner": [call("ask_colleague", message="Please review the launch plan.")],
    "reviewer": [call("ask_colleague", message="Please finish the launch plan first.")],
}


class Script:
    def __init__(self) -> None:
        self.requests = dict.fromkeys(_REPLIES, 0)

    def __call__(self, request: ModelRequest) -> Reply:
        self.requests[request.model] += 1
        if self.requests[request.model] >= GIVES_UP_AFTER:
            return say("I give up.")
        replies = _REPLIES[request.model]
        return replace(replies[min(request.step, len(replies) - 1)], seconds=_THINKING_SECONDS)
