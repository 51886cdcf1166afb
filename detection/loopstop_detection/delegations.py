"""Noticing that one agent took up another's work, while the spans that would say so are still open."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from loopstop_detection.branches import Branch
from loopstop_detection.messages import ToolCall
from loopstop_detection.step import Kind, Step
from loopstop_detection.text import is_placeholder, parse_json

_OFFERS = 32
_SHORTEST_QUOTE = 12
_KEPT_CHARACTERS = 256
# A quote is looked for at the ends of a long prompt.
_EDGE = 1 << 17
# A swarm of Strands lists its hand-offs so far in each prompt, which would make every one look new.
_ROLL_CALL = re.compile(r"Previous agents who worked on this: .*")


@dataclass(slots=True, eq=False)
class _Offer:
    """The opening words of something an agent said, in a reply or in a call's argument."""

    words: str
    length: int
    actor: str
    branch: Branch
    call: ToolCall | None
    end_ns: int


class Delegations:
    """The evidence is a stamped agent path, or a prompt that quotes what another branch has just said."""

    def __init__(self) -> None:
        self._offers: list[_Offer] = []

    def taken_up(self, step: Step, branch: Branch) -> Step | None:
        """The delegation that led to this model step, if one did."""
        prompt = step.turn.prompt if step.turn else None
        if not prompt or is_placeholder(prompt):
            return None
        path = step.stamp.agent_path if step.stamp else ()
        if len(path) > 1 and path[-2] != path[-1]:
            giver, depth = path[-2], 0
        elif offer := self._quoted(prompt, step, branch):
            self._offers.remove(offer)
            # Only a giver that is waiting for the answer stands above the taker.
            giver, depth = offer.actor, offer.branch.depth + _is_open(offer)
        else:
            return None
        delegation = step.implied()
        delegation.kind, delegation.agent, delegation.target = Kind.DELEGATION, giver, step.actor
        delegation.arguments, delegation.depth = _ROLL_CALL.sub("", prompt), depth
        return delegation

    def note_reply(self, step: Step, branch: Branch) -> None:
        self._close_offers(branch)
        if step.reply is None:
            return
        for call in step.reply.calls:
            arguments = parse_json(call.arguments) if isinstance(call.arguments, str) else call.arguments
            for value in arguments.values() if isinstance(arguments, (dict, Mapping)) else ():
                if isinstance(value, str):
                    self._offer(value.strip(), step, branch, call)
        if not step.reply.calls:
            self._offer(step.reply.text.strip(), step, branch, None)
        del self._offers[:-_OFFERS]

    def _quoted(self, prompt: str, step: Step, branch: Branch) -> _Offer | None:
        ends = prompt if len(prompt) <= 2 * _EDGE else f"{prompt[:_EDGE]}\0{prompt[-_EDGE:]}"
        for offer in reversed(self._offers):
            if offer.branch is not branch and offer.words in ends and _fits(offer, prompt, step):
                return offer
        return None

    def _close_offers(self, branch: Branch) -> None:
        """It no longer awaits its earlier calls, whose arguments may be large."""
        for offer in reversed(self._offers):
            if offer.branch is branch:
                if offer.call is None:
                    return
                offer.call = None

    def _offer(self, words: str, step: Step, branch: Branch, call: ToolCall | None) -> None:
        if words:
            self._offers.append(
                _Offer(words[:_KEPT_CHARACTERS], len(words), step.actor, branch, call, step.end_ns)
            )


def _fits(offer: _Offer, prompt: str, step: Step) -> bool:
    whole_prompt = offer.length == len(prompt.strip())
    if offer.actor != step.actor:
        return whole_prompt or offer.length >= _SHORTEST_QUOTE
    # Copies of one agent on one task also quote their prompt, so a call to itself needs more proof.
    return whole_prompt and _is_open(offer) and offer.end_ns <= step.start_ns


def _is_open(offer: _Offer) -> bool:
    return any(call is offer.call for call in offer.branch.awaited)
