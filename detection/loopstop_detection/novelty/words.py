"""Cutting text into words, also in scripts that are written without spaces."""

import re
import unicodedata

# Thai, Lao, Myanmar, Khmer, kana and Han.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
# Python's \w leaves out the combining vowels of the Indic scripts.
_WORD = re.compile(rf"([{UNSPACED}]+)|(?:[^\W{UNSPACED}]|[\u0900-\u0dff])+")
_ASCII_WORD = re.compile(r"\w+", re.ASCII)
_ACCENT = re.compile("[\u0300-\u036f]")


def words(text: str) -> list[str]:
    """Where nothing marks a word's end, each pair of neighbouring characters stands in for one."""
    if text.isascii():
        return _ASCII_WORD.findall(text)
    found = []
    for match in _WORD.finditer(text):
        run = match.group()
        found += [run[i : i + 2] for i in range(max(1, len(run) - 1))] if match.group(1) else [run]
    return found


def folded(text: str) -> str:
    """The text without case, accents, or the differences between kinds of apostrophe and space."""
    if not text.isascii():
        text = _ACCENT.sub("", unicodedata.normalize("NFKD", text)).replace("\u2019", "'")
    return " ".join(text.casefold().split())
