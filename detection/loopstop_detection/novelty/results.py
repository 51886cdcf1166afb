"""Reading a tool's result: what in it is noise, and whether it is a failure, a blank or an answer."""

import re

from loopstop_detection.text import digest

# Noise is looked for at the ends of a long result. Its middle has to be the same to the letter.
_EDGE = 2048
_PASSAGE = 48
_PASSAGES = 64
_LONGEST_SPLIT = 32_768

_TIMESTAMP = re.compile(
    r"(?<!\d)(?:\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?|\d\d?:\d\d:\d\d|1[5-9]\d{8}(?:\d{3})?(?!\d))"
    r"(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
)
# How long something took, or which try this is. A countdown, or "3 of 40", is neither.
_MEASURE = re.compile(
    r"\d[\d.]{0,12} ?(?:[mµun]s|毫秒)\b|\d{1,6}\.\d{1,9} ?s(?:ec|econds)?\b"
    r"|(?:after|took|elapsed|latency|duration|response.time|_ms|après)\w{0,8}\W{0,4}\d[\d.]{0,12}"
    r"|(?:attempts?|try|tries|retry|retries|it[eé]ration|essai|tentative|迭代|尝试|重试)"
    r"\W{0,4}\d{1,6}\b(?! ?(?:/|of |sur ))"
    r"|第 ?\d{1,6} ?[次轮]",
    re.IGNORECASE,
)
_ID = re.compile(
    r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
    r"|(?<![a-z0-9])(?=[a-z]{0,40}\d[a-z]{0,40}\d)(?=\d{0,40}[a-z])[a-z0-9]{6,64}(?![a-z0-9])"
    r"|(?<![a-z0-9])\d{8,40}(?![a-z0-9])"
    r"|(?:(?<=id\":)|(?<=id\":\")|(?<=id[=: ])|(?<=id: )|(?<=#))[\w-]{0,12}\d{1,12}\b",
    re.IGNORECASE,
)
# A hash changes with what it stands for, and a cursor with how far the work has come.
_STANDS_FOR_CONTENT = re.compile(
    r"(?:hash|sha\d{0,3}|md5|checksum|digest|signed|media|etag|commit|revision|version|cursor|offset|next\w{0,12})"
    r"[\W_]{0,4}$",
    re.IGNORECASE,
)
_DIGIT = re.compile(r"\d")
_LETTERS = re.compile(r"[^\W\d_]+")
_PIECE_END = re.compile(r'"|\n|\\n')
_ACKNOWLEDGING = frozenset(
    {"ok", "sent", "queued", "accepted", "created", "saved", "posted", "delivered", "submitted"}
    | {"success", "successfully", "receipt", "envoyé", "créé", "enregistré"}
)
_FAILURE = re.compile(
    r"\W{0,4}(?:\w{0,40}(?:error|exception)|traceback|failed|fatal|erreur|échec|错误|失败)(?![a-z_])"
    r"(?!\W{0,3}(?:null|none|false|0|\"\"|\[\]|\{\}))",
    re.IGNORECASE,
)
_BLANK = re.compile(
    r"^(?:\[\]|\{\})$|\"(?:results|items|hits|matches|documents|data)\":\[\]"
    r"|\bno (?:\w+ ){0,2}(?:results?|match(?:es)?|hits?|found|data)\b|\b0 (?:results|matches|hits)\b"
    r"|not found|nothing (?:was )?found|could not find|aucun|introuvable"
    r"|未找到|没有找到|没有结果|无结果|見つかり|ไม่พบ",
    re.IGNORECASE,
)


def is_failure(result: str) -> bool:
    """Many tools report a failure in words only, and a plain loop has no other way."""
    return bool(_FAILURE.match(result))


def is_blank(result: str) -> bool:
    """Whether this says that nothing was found."""
    return bool(_BLANK.search(result, 0, 200))


def gist(result: str) -> int:
    """The same for two results that differ only in timestamps, timings, receipts or the order of passages."""
    if len(result) > 2 * _EDGE:
        plain = without_noise(result[:_EDGE]) + result[_EDGE:-_EDGE] + without_noise(result[-_EDGE:])
    else:
        plain = without_noise(result)
    return digest(*sorted(_reorderable(plain) or [plain]))


def passages(result: str) -> list[int]:
    """Digests of the long stretches that make up most of a result, as found documents do."""
    long = [piece for piece in _pieces(result) if len(piece) >= _PASSAGE]
    mostly = sum(map(len, long)) >= 0.6 * len(result)
    return [digest(piece.strip()) for piece in long] if mostly and len(long) <= _PASSAGES else []


def without_noise(text: str) -> str:
    if not _DIGIT.search(text):
        return text
    untimed, timestamps = _TIMESTAMP.subn("\x00", text)
    untimed = _MEASURE.sub("\x00", untimed)
    plain = _ID.sub(_mask_id, untimed)
    ids = plain.count("\x00") - untimed.count("\x00")
    if timestamps >= 3 and _are_the_content(timestamps, plain):
        return text
    return untimed if ids and _are_the_content(ids, plain) else plain


def _mask_id(found: re.Match[str]) -> str:
    label = found.string[max(0, found.start() - 24) : found.start()]
    return found.group() if _STANDS_FOR_CONTENT.search(label) else "\x00"


def _are_the_content(marks: int, rest: str) -> bool:
    """A list of ids or of times is what was asked for. One beside an acknowledgement is a receipt."""
    if marks >= 5:
        return True
    others = set(_LETTERS.findall(rest.lower()))
    return 2 * marks >= len(others) and not (marks == 1 and others & _ACKNOWLEDGING)


def _pieces(result: str) -> list[str]:
    return _PIECE_END.split(result) if 2 * _PASSAGE <= len(result) <= _LONGEST_SPLIT else []


def _reorderable(result: str) -> list[str]:
    pieces = _pieces(result)
    long = [len(piece) for piece in pieces if len(piece) >= _PASSAGE]
    return pieces if len(long) > 1 and sum(long) >= 0.8 * len(result) and len(pieces) <= 4 * _PASSAGES else []
