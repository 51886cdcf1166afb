"""Which detectors a policy uses and which steps each is shown, worked out once for all sessions."""

from dataclasses import dataclass
from functools import lru_cache
from typing import get_args

from loopstop_detection.detectors import DETECTORS
from loopstop_detection.detectors.base import Detector, Scope
from loopstop_detection.step import Kind


@dataclass(slots=True, frozen=True)
class Lineup:
    watching: dict[Scope, list[type[Detector]]]
    # By a step's kind, and then by whether it is stale: places in the line of a branch's detectors, the
    # team's and the session's.
    shown: dict[Kind, tuple[list[int], list[int]]]


@lru_cache(maxsize=16)
def lineup(in_use: frozenset[str]) -> Lineup:
    used = [detector for detector in DETECTORS if detector.is_among(in_use)]
    watching = {scope: [one for one in used if one.watches == scope] for scope in get_args(Scope)}
    line = [detector for detectors in watching.values() for detector in detectors]
    shown = {}
    for kind in Kind:
        places = [place for place, detector in enumerate(line) if kind in detector.sees]
        shown[kind] = ([place for place in places if not line[place].only_stale], places)
    return Lineup(watching, shown)
