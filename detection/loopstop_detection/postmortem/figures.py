"""What the chart and the graph are drawn from."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from loopstop_detection.postmortem.episodes import Episode
from loopstop_detection.postmortem.shapes import Bar, Edge
from loopstop_detection.postmortem.trail import Entry

_MOST_BARS = 160
_MOST_EDGES = 200

_Key = tuple[str, str, Literal["call", "handoff", "then"]]


def bars(entries: list[Entry], wasted: set[int]) -> list[Bar]:
    # Even, so that a loop of a request and a tool gives each bar as many requests.
    size = 1 if len(entries) <= _MOST_BARS else 2 * math.ceil(len(entries) / _MOST_BARS / 2)
    made = []
    for start in range(0, len(entries), size):
        steps = [entry.view for entry in entries[start : start + size]]
        lost = [step for step in steps if step.number in wasted]
        made.append(
            Bar(
                first=steps[0].number,
                last=steps[-1].number,
                tokens=sum(step.tokens or 0 for step in steps),
                wasted_tokens=sum(step.tokens or 0 for step in lost),
                dollars=sum(step.dollars or 0 for step in steps),
                wasted_dollars=sum(step.dollars or 0 for step in lost),
            )
        )
    return made


def edges(entries: list[Entry], episodes: Sequence[Episode]) -> list[Edge]:
    """Those of a loop first, then the most used."""
    times = _counted(entries)
    in_loop = _counted([entry for episode in episodes for entry in episode.wasted])
    for episode in episodes:
        tools = [entry.view.name for entry in episode.wasted if entry.view.kind == "tool"]
        order = Counter[_Key]((one, other, "then") for one, other in pairwise(tools) if one != other)
        times, in_loop = times + order, in_loop + order
    ranked = sorted(times, key=lambda key: (-in_loop[key], -times[key]))[:_MOST_EDGES]
    return [
        Edge(source=key[0], target=key[1], kind=key[2], times=times[key], times_in_loop=in_loop[key])
        for key in ranked
    ]


def _counted(entries: list[Entry]) -> Counter[_Key]:
    made, taken_up = Counter[_Key](), Counter[_Key]()
    for entry in entries:
        view = entry.view
        if view.kind != "model":
            made[view.agent, view.name, "call" if view.kind == "tool" else "handoff"] += 1
        elif entry.given_by:
            taken_up[entry.given_by, view.agent, "handoff"] += 1
    # One hop can show twice: as the giver's hand-off, and as the taker's prompt.
    return made | taken_up
