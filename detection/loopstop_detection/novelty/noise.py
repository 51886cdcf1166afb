"""What changes from one result to the next and says nothing: timestamps, timings, counters and receipts."""

import re
from collections.abc import Iterator

from loopstop_detection.novelty.words import words
from loopstop_detection.text import holds_any

_MASK = "\x00"
# A result with this many different words is about something else than an id in it.
_MANY_WORDS = 30

_DIGIT = re.compile(r"\d")
_TIMESTAMP = re.compile(
    r"\d(?<!\d\d)(?:\d{3}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d)?|\d?:\d\d:\d\d|\d?h\d\d"
    r"|\d?[时時]\d\d?分(?:\d\d?秒)?|(?<=1)[5-9]\d{8}(?:\d{3})?(?!\d))(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?"
)
# A time that says how far the work has come.
_HOW_FAR = re.compile(
    rf"(?:through|up.to|position|watermark|offset|cursor|jusqu\S{{0,3}})\W{{0,4}}{_MASK}"
    rf"|{_MASK} ?(?:of|/|sur) ?{_MASK}",
    re.IGNORECASE,
)
_TIMING = re.compile(r"\d[\d.,]{0,12} ?(?:[mµun]s\b|毫秒)|\d{1,6}[.,]\d{1,9} ?(?:s(?:ec|econde?s)?\b|秒)")
# How long something took, or which try this is. A countdown, or "3 of 40", is neither.
_LABELLED = re.compile(
    r"(?=[atelrdi_耗迭尝重第])(?:(?:after|took|elapsed|latency|duration|response.time|_ms|après|durée|耗时)\w{0,8}\W{0,4}\d[\d.]{0,12}"
    # As a word, or a hump of one: "entries" and "registry" count no tries.
    r"|(?:(?-i:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?:r[eé])?(?:attempts?|try|tries|it[eé]ration|essai|tentative)"
    r"|迭代|尝试|重试)"
    r"\W{0,4}\d{1,6}\b(?! ?(?:/|of |sur ))|第 ?\d{1,6} ?[次轮])",
    re.IGNORECASE,
)
# What ASCII text has to hold for that pattern to match, which is the slowest here.
_LABEL_CLUES = (
    "after",
    "took",
    "elapsed",
    "latency",
    "ration",
    "time",
    "_ms",
    "attempt",
    "try",
    "tries",
    "essai",
    "tentative",
)
# Plain words are passed over in one go.
_TOKEN = re.compile(
    r"(?:[A-Za-z]++(?![0-9-])|[^A-Za-z0-9]++)*+"
    r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[A-Z]{2,8}-[0-9]{2,12}|[A-Za-z0-9]*)"
)
_NAMED_AS_ID = re.compile(r"(?:id|ref|reference|receipt|no\.|n°|#|[号號])[\W_]{0,4}$", re.IGNORECASE)
_NAMED_AS_NOISE = re.compile(r"(?:req|trace|correlation|nonce|receipt|ray)[\w -]{0,8}\W{0,4}$", re.IGNORECASE)
# A hash changes with what it stands for, and a cursor with how far the work has come.
_NAMED_AS_CONTENT = re.compile(
    r"(?:hash|sha\d{0,3}|md5|checksum|digest|signed|media|etag|commit|revision|version|cursor|offset"
    r"|next\w{0,12})[\W_]{0,4}$",
    re.IGNORECASE,
)
# Failures are stamped in more formats than a list could hold. All are numbers close together, with a year.
_NUMBERS_TOGETHER = re.compile(r"\d{1,9}(?:\D{1,3}\d{1,9}){2,8}")
_YEAR = re.compile(r"(?<!\d)20[2-9]\d(?!\d)")


def without_noise(text: str, *, receipt: bool = False, failure: bool = False) -> str:
    """An id is noise in a failure, in a receipt for something done, or beside much else."""
    if not _DIGIT.search(text):
        return text
    untimed, timestamps = _TIMESTAMP.subn(_MASK, text)
    listed = timestamps >= 3 and _are_the_content(timestamps, untimed)
    if timestamps and not failure and (listed or _HOW_FAR.search(untimed)):
        return text
    if failure:
        untimed = _NUMBERS_TOGETHER.sub(
            lambda run: _MASK if _YEAR.search(run.group()) else run.group(), untimed
        )
    untimed = _TIMING.sub(_MASK, untimed)
    if not untimed.isascii() or holds_any(untimed.lower(), _LABEL_CLUES):
        untimed = _LABELLED.sub(_MASK, untimed)
    return _without_ids(untimed, receipt or failure) if _DIGIT.search(untimed) else untimed


def without_timestamps(text: str) -> str:
    return _TIMESTAMP.sub(_MASK, text)


def _without_ids(text: str, expected: bool) -> str:
    ids = list(_ids(text))
    if not ids:
        return text
    rest = _masked(text, [found for found, _ in ids])
    alone_in_receipt = expected and len(ids) == 1
    if (alone_in_receipt or not _are_the_content(len(ids), rest)) and (
        expected or _others(rest) >= _MANY_WORDS
    ):
        return rest
    return _masked(text, [found for found, label in ids if _NAMED_AS_NOISE.search(label)])


def _ids(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each id that may be noise, with the text just before it."""
    for found in _TOKEN.finditer(text):
        token, start = found.group(1), found.start(1)
        is_number = token.isdigit()
        if token.isalpha() or (len(token) < 6 and not is_number):
            continue
        label = text[max(0, start - 24) : start]
        if is_number and len(token) < 8 and not _NAMED_AS_ID.search(label[-14:]):
            continue
        if not _NAMED_AS_CONTENT.search(label):
            yield found, label


def _masked(text: str, found: list[re.Match[str]]) -> str:
    starts, ends = [0, *(one.end(1) for one in found)], [*(one.start(1) for one in found), len(text)]
    return _MASK.join(text[start:end] for start, end in zip(starts, ends, strict=True))


def _are_the_content(marks: int, rest: str) -> bool:
    """A list of ids or of times is what was asked for."""
    return marks >= 5 or 2 * marks >= _others(rest)


def _others(rest: str) -> int:
    return len({word for word in words(rest) if not word.isdigit()})
