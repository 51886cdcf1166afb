"""Keyed signatures, which tell equal texts from different ones and let nobody guess either."""

import secrets
from hashlib import blake2b

# Made at import, so that a forked child signs as its parent does.
_RANDOM_KEY = secrets.token_bytes(32)
# With no digits, the engine cannot take a signature for a time or a nonce. With no vowels, nor for a word.
_LETTERS = str.maketrans("0123456789abcdef", "bcdfghjkmnpqrstv")

_key = _RANDOM_KEY


def use_key(shared: str | None) -> None:
    """Sign with the user's key from now on, or with this process's own if there is none."""
    global _key
    _key = blake2b(_bytes(shared)).digest() if shared else _RANDOM_KEY


def sign(text: str) -> str:
    return blake2b(_bytes(text), key=_key, digest_size=8).hexdigest().translate(_LETTERS)


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
