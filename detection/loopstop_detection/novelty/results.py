"""Reading a tool's result: whether it is a failure, a blank, an acknowledgement or an answer."""

import re

from loopstop_detection.novelty.noise import without_noise
from loopstop_detection.text import digest, holds_any

# Noise is looked for at the ends of a long result. Its middle has to be the same to the letter.
_EDGE = 1024
_OPENING = 160
_PASSAGE = 48
_PASSAGES = 64
_LONGEST_SPLIT = 32_768
# What a list puts around a document: its rank, its score and their punctuation.
_TRIMMINGS = "0123456789.-*#[]():,、 "

_FAILURE = re.compile(
    r"\W{0,4}(?:\w{0,40}(?:error|exception)|traceback|failed|fatal|erreur|échec|错误|失败)(?![a-z_])"
    r"(?!\W{0,3}(?:null|none|false|0|\"\"|\[\]|\{\}))",
    re.IGNORECASE,
)
# These three are matched in lower case.
_NOT_YET = re.compile(
    r"pending|running|in.progress|processing|not.ready|busy|rate.limit|too many requests"
    r"|unavailable|en cours|处理中"
)
_BLANK = re.compile(
    r"\"(?:results|items|hits|matches|documents|data)\":\[\]|not found|nothing (?:was )?found|could not find"
    r"|\bno (?:\w+ ){0,2}(?:results?|match(?:es)?|hits?|found|data)\b|\b0 (?:results|matches|hits)\b"
    r"|aucun|introuvable|未找到|没有找到|没有结果|无结果|見つかり|ไม่พบ"
)
# What ASCII text has to hold for that pattern to match. Looking for these is ten times as fast.
_BLANK_CLUES = (
    "found",
    "no ",
    '":[]',
    "not find",
    "0 results",
    "0 matches",
    "0 hits",
    "aucun",
    "introuvable",
)
_DONE = (
    "ok|sent|queued|accepted|created|saved|posted|delivered|submitted|added|updated|deleted|removed"
    "|recorded|logged|noted|applied|scheduled|closed|success|successful|successfully|succeeded|passed|receipt"
)
_ACKNOWLEDGEMENT = re.compile(
    rf"\b(?:{_DONE}|envoyée?|créée?|enregistrée?|ajoutée?|succès)\b"
    r"|成功|已(?:发送|创建|保存|提交|添加|受理)|しました"
)
_DONE_WORDS = frozenset(_DONE.encode().split(b"|"))
_ONLY_WORDS = re.sub(rb"\W", b" ", bytes(range(256)))


def is_failure(result: str) -> bool:
    """Many tools report a failure in words only, and a plain loop has no other way."""
    return bool(_FAILURE.match(result))


def is_blank(result: str) -> bool:
    """Whether this says that nothing was found."""
    opening = result[:_OPENING].lower()
    if opening.isascii() and not holds_any(opening, _BLANK_CLUES):
        return result in ("[]", "{}")
    return bool(_BLANK.search(opening))


def is_not_yet(result: str) -> bool:
    """Whether this says to come back later."""
    return bool(_NOT_YET.search(result[:_OPENING].lower()))


def is_acknowledgement(result: str) -> bool:
    """Whether this says that something was done."""
    opening = result[:_OPENING].lower()
    if opening.isascii():
        return not _DONE_WORDS.isdisjoint(opening.encode().translate(_ONLY_WORDS).split())
    return bool(_ACKNOWLEDGEMENT.search(opening))


def gist(result: str, failed: bool, sends: bool | None = None) -> int:
    """The same for two results that differ only in noise or in the order of their passages.

    An id is a receipt if the call `sends` something, and what was asked for if it does not. Where that is not
    known, the result's own words decide.
    """
    receipt = is_acknowledgement(result) or is_blank(result) if sends is None else sends
    if len(result) > 2 * _EDGE:
        head, tail = (without_noise(end, failure=failed) for end in (result[:_EDGE], result[-_EDGE:]))
        plain = head + result[_EDGE:-_EDGE] + tail
    else:
        plain = without_noise(result, receipt=receipt, failure=failed)
    pieces = _pieces(plain)
    return digest(*sorted(pieces)) if len(_passages(pieces, 0.8 * len(plain))) > 1 else digest(plain)


def passages(result: str) -> list[int]:
    """Digests of the long stretches that make up most of a result, as found documents do."""
    pieces = _pieces(result)
    if len(pieces) != 1:
        pieces = _passages(pieces, 0.6 * len(result))
    return [digest(piece.strip(_TRIMMINGS)) for piece in pieces]


def _pieces(result: str) -> list[str]:
    if not _PASSAGE <= len(result) <= _LONGEST_SPLIT:
        return []
    if "\\" in result:
        result = result.replace("\\n", '"')
    return result.replace("\n", '"').split('"')


def _passages(pieces: list[str], least_characters: float) -> list[str]:
    # A character of Chinese says about what three letters do, and takes three bytes.
    long = [
        piece
        for piece in pieces
        if len(piece if piece.isascii() else piece.encode(errors="ignore")) >= _PASSAGE
    ]
    return long if len(long) <= _PASSAGES and sum(map(len, long)) >= least_characters else []
