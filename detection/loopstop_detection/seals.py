"""What an agent says of a step whose content it masked or hashed, so that the step is judged as it was.

A mask can look like a nonce, and a hash hides that a result said "try later". So the agent's engine, which
read the real content, sends what it made of it.
"""

from dataclasses import dataclass

from loopstop_detection.span import Attributes

# How the stand-in for a secret begins.
MASK = "[masked:"

_TRAITS = "loopstop.seal"
_SIGNATURE = "loopstop.seal.signature"
_CHARACTERS = "loopstop.seal.characters"
_FLAGS = ("hashed", "reworded", "failed", "not_yet")
_MAX_CHARACTERS = 2**40


@dataclass(slots=True, frozen=True)
class Seal:
    hashed: bool = False
    # Of a tool call: keyed, and the same for calls that the agent's engine took for the same.
    signature: str = ""
    reworded: bool = False
    failed: bool = False
    not_yet: bool = False
    # Of a model call that reported no usage: the real lengths of its request and its reply.
    characters: tuple[int, int] | None = None

    def attributes(self) -> dict[str, str | tuple[int, int]]:
        traits = " ".join(["sealed", *(flag for flag in _FLAGS if getattr(self, flag))])
        every: dict[str, str | tuple[int, int] | None] = {
            _TRAITS: traits,
            _SIGNATURE: self.signature,
            _CHARACTERS: self.characters,
        }
        return {key: value for key, value in every.items() if value}


def read_seal(attributes: Attributes) -> Seal | None:
    traits, signature = attributes.get(_TRAITS), attributes.get(_SIGNATURE)
    if not isinstance(traits, str):
        return None
    characters = None
    match attributes.get(_CHARACTERS):
        case [int(sent), int(said)] if 0 <= sent < _MAX_CHARACTERS and 0 <= said < _MAX_CHARACTERS:
            characters = (sent, said)
    named = traits.split()
    return Seal(
        signature=signature if isinstance(signature, str) else "",
        characters=characters,
        **{flag: flag in named for flag in _FLAGS},
    )
