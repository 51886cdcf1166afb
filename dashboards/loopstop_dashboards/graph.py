"""Agents on the left, tools on the right, and who called whom."""

from dataclasses import dataclass

from loopstop_detection.postmortem.shapes import Edge
from loopstop_detection.text import printable

WIDTH = 380
NODE_WIDTH = 124
NODE_HEIGHT = 26
_ROW = 38
_MARGIN = 34
_MOST_A_SIDE = 8
_LONGEST_LABEL = 17


@dataclass(frozen=True)
class Node:
    name: str
    is_agent: bool
    x: float
    y: float
    in_loop: bool

    @property
    def label(self) -> str:
        return printable(printable(self.name), _LONGEST_LABEL)

    @property
    def middle(self) -> float:
        return self.y + NODE_HEIGHT / 2


@dataclass(frozen=True)
class Line:
    edge: Edge
    path: str
    label_x: float
    label_y: float


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    lines: list[Line]
    height: float
    left_out: int
    width: int = WIDTH
    node_width: int = NODE_WIDTH
    node_height: int = NODE_HEIGHT


def of(edges: list[Edge]) -> Graph | None:
    """The edges come with a loop's first, so those are the last to be left out."""
    if not edges:
        return None
    in_loop: dict[tuple[str, bool], bool] = {}
    for edge in edges:
        for end in _ends(edge):
            in_loop[end] = in_loop.get(end, False) or bool(edge.times_in_loop)
    sides = {side: [name for name, is_agent in in_loop if is_agent == side] for side in (True, False)}
    rows = min(_MOST_A_SIDE, max(map(len, sides.values())))
    nodes = {}
    for is_agent, every in sides.items():
        names = every[:_MOST_A_SIDE]
        x = (
            (_MARGIN if sides[False] else (WIDTH - NODE_WIDTH) / 2)
            if is_agent
            else WIDTH - _MARGIN - NODE_WIDTH
        )
        for row, name in enumerate(names):
            y = (row + (rows - len(names)) / 2) * _ROW + (_ROW - NODE_HEIGHT) / 2
            nodes[name, is_agent] = Node(name, is_agent, x, y, in_loop[name, is_agent])
    shown = [edge for edge in reversed(edges) if all(end in nodes for end in _ends(edge))]
    lines = [_line(edge, *(nodes[end] for end in _ends(edge))) for edge in shown]
    return Graph(list(nodes.values()), lines, rows * _ROW, len(in_loop) - len(nodes))


def _ends(edge: Edge) -> tuple[tuple[str, bool], tuple[str, bool]]:
    return (edge.source, edge.kind != "then"), (edge.target, edge.kind == "handoff")


def _line(edge: Edge, source: Node, target: Node) -> Line:
    start, end = source.middle, target.middle
    if edge.kind == "call":
        left, right = source.x + NODE_WIDTH, target.x
        bend = (left + right) / 2
        return Line(edge, f"M{left} {start}C{bend} {start} {bend} {end} {right} {end}", right - 20, end - 6)
    # The way back swings wider and leaves from another height, so that a cycle shows as a ring.
    is_back = end <= start
    start, end = (start + 6, end - 6) if is_back else (start + 4, end - 4)
    outward = -1 if source.is_agent else 1
    x = source.x + (0 if source.is_agent else NODE_WIDTH)
    reach = x + outward * (38 if is_back else 20)
    return Line(edge, f"M{x} {start}C{reach} {start} {reach} {end} {x} {end}", 0, 0)
