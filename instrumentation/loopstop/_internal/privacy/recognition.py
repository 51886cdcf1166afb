"""Where the secrets in a plain text are: known by their shape, or by the label before them.

The text is hostile. Every pattern opens with a literal, and is bounded or cannot fail after a long scan.
"""

import re
from collections.abc import Iterator

Place = tuple[int, int]

# The opening of each kind of key, and what follows it.
_KEYS = {
    # OpenAI, Anthropic and many more. The look ahead spares "sk-learn-and-other-libraries".
    "sk-": r"(?=[\w-]{0,24}?(?:[A-Z]|[a-z0-9]{12}))[\w-]{16,}",
    "sk_": r"(?:live_|test_)?[A-Za-z0-9]{16,}",
    "rk_": r"(?:live|test)_[A-Za-z0-9]{16,}",
    "whsec_": r"[A-Za-z0-9+/=]{24,}",
    "gh": r"[pousr]_[A-Za-z0-9]{20,}",
    "github_pat_": r"\w{20,}",
    "glpat-": r"[\w-]{20,}",
    "gsk_": r"[A-Za-z0-9]{20,}",
    "hf_": r"[A-Za-z0-9]{30,}",
    "npm_": r"[A-Za-z0-9]{30,}",
    "pypi-": r"Ag[\w-]{30,}",
    "lsv2_": r"\w{30,}",
    "pplx-": r"[A-Za-z0-9]{30,}",
    "tvly-": r"[\w-]{20,}",
    "xai-": r"[A-Za-z0-9]{30,}",
    "xox": r"[a-z]-\d[\w-]{10,}",
    "xapp-": r"\d[\w-]{10,}",
    "hooks.slack.com/services/": r"[\w/]{20,}",
    "AKIA": r"[A-Z0-9]{16}\b",
    "ASIA": r"[A-Z0-9]{16}\b",
    "AIza": r"[\w-]{30,}",
    "GOCSPX-": r"[\w-]{20,}",
    "ya29.": r"[\w.-]{20,}",
    "SG.": r"[\w-]{16,64}\.[\w-]{16,}",
    # A JSON Web Token.
    "eyJ": r"(?<![_-]...)[\w-]{8,}+\.[\w-]{2,}+(?:\.[\w-]*+){1,3}",
}
# A key starts a word, and in text that was escaped, "\n" ends one.
_KEY = re.compile(
    "|".join(
        rf"{re.escape(opening)}(?:(?<![A-Za-z0-9].{{{len(opening)}}})|(?<=\\[nrt].{{{len(opening)}}})){rest}"
        for opening, rest in _KEYS.items()
    ),
    re.ASCII,
)
# The secret is the one group that matched. These are matched in lower case.
_SETTINGS = tuple(
    re.compile(pattern, re.ASCII)
    for pattern in (
        # To its last line, or as far as it goes if it was cut.
        r"-----begin [a-z0-9 ]{0,24}private key(?: block)?-----((?:[\w\s+/=:,.]|\\++[nr/]|-(?!----)){32,}+)",
        r"://(?:[^\s/:@\"'<>\\]{0,128}+:([^\s/?\"'<>\\]{1,256})|([\w-]{20,256}+))@",
        r"bearer +((?=[a-z._~+/-]{0,24}\d|[\w.~+/-]{24})[\w.~+/-]{8,}+=*)",
        r"cookie: *([\w.-]{1,64}+=[^\r\n\"'\\]{8,}+)",
        r"curl (?:[^\s]{1,200}+ ){0,8}?(?:-u|--user) ?[\"']?[^\s:\"']{1,128}+:([^\s\"'\\]++)",
        r"mysql(?:dump|admin)? (?:[^\s]{1,200}+ ){0,8}?-p[\"']?([^\s\"'\\]++)",
        r"<(?:password|passwd|secret|api[_-]?key)>([^<\n]{1,256}+)</",
        # An environment in Kubernetes' YAML.
        r"name: \w{0,64}?(?:password|secret|token|api_key)\s{1,40}+value: [\"']?([^\s\"'\\]++)",
        r"sig(?<=[?&-]sig)(?:nature)?=([\w%+/-]{20,}+)",
    )
)

_LABELS = (
    r"pass(?:words?|wd|phrase|(?<=_pass))|pwd|secrets?|token|credentials?|authorization"
    r"|(?:api|secret|access|private|account|signing|encryption|subscription)[ _-]?keys?"
)
_NAME = re.compile(rf"(?:{_LABELS}|^(?:set-)?cookie)$")
_LABEL = re.compile(
    rf"({_LABELS})(?:\\{{0,7}}[\"']\]?|\*\*)?"
    r"( {0,8}(?:: str ?=|=>|:=|=(?!=)|:(?:\*\*(?= )|(?!:)))[ \t]{0,8}| is:? | )(?:(?:bearer|basic|token) )?"
)
# Parsers, paging and permissions use these words too, so the value has to look random.
_VAGUE = ("token", "credential", "credentials", "authorization", "pwd", "pass")
_PAGING = re.compile(r"(?:page|next|continuation|cursor|sync)[_-]?$")
_SCHEME = re.compile(r"^(?:bearer|basic|token|api-?key) +", re.IGNORECASE)
_FLAG = re.compile(r"(?<![\w-])(?>[\w-]*?--)[\w-]*+$")

_QUOTED = re.compile(
    r"""[bfr]?(?:"((?:[^"\\\n]|\\.)*+)"|'((?:[^'\\\n]|\\.)*+)'|\\{1,7}"((?:[^"\\\n]|\\++[^"\\\n])*+)\\++")"""
)
_BARE = re.compile(r"[^\s\"'`\\,;&<>\u3000-\u9fff\uff00-\uffef]++")
_BARE_IN_ENVIRONMENT = re.compile(r"[^\s\"'`\\]++")
_STAND_IN = re.compile(
    r"\$[A-Za-z_]+|\$?\{.*|\$\(.*|<.*>|%s|%\(.*|[*.x…]+|\[(?:masked:|redacted).*|none|null|true|false",
    re.IGNORECASE,
)
_CODE = re.compile(r"[A-Za-z_][\w.]*+[(\[]|[a-z_]++(?:\.[A-Za-z_]\w{0,24}+)++$|[(\[{]|https?://")
_NOT_A_WORD = re.compile(r"\d|[!@#$%^*+].")


def places(text: str) -> Iterator[Place]:
    """In no order, and they may overlap."""
    yield from (found.span() for found in _KEY.finditer(text))
    # Quicker than ignoring case, and unlike `lower()` alone it keeps every character in its place.
    lower = text.encode("ascii", "replace").decode().lower()
    for pattern in _SETTINGS:
        for found in pattern.finditer(lower):
            start, end = found.span(found.lastindex or 0)
            if not _STAND_IN.fullmatch(text, start, end):
                yield start, end
    yield from _labelled(text, lower)


def names_a_secret(name: str, value: str) -> bool:
    """Whether a field of this name, with this value, holds one."""
    name = name[-64:].lower()
    label = _NAME.search(name)
    return bool(label and _fits(label.group(), name[: label.start()], _SCHEME.sub("", value)))


def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(name[-64:].lower()))


def _labelled(text: str, lower: str) -> Iterator[Place]:
    read_to = 0
    for found in _LABEL.finditer(lower):
        (label, joint), at = found.groups(), found.end()
        if at < read_to:
            continue
        before = lower[max(0, found.start() - 32) : found.start()]
        is_flag = "--" in before and bool(_FLAG.search(before))
        if joint == " " and not is_flag:
            continue
        if quoted := _QUOTED.match(text, at):
            start, end = quoted.span(quoted.lastindex or 0)
            # In `input("Password: ")`, the quote closes a string.
            if not text.startswith((" ", ",", ")", "+"), start) and _fits(label, before, text[start:end]):
                yield start, end
            continue
        in_environment = joint == "=" and text[found.start() : at].isupper()
        # A quote that never closes is a text that was cut.
        at += text.startswith(('"', "'"), at)
        if bare := (_BARE_IN_ENVIRONMENT if in_environment else _BARE).match(text, at):
            read_to, value = bare.end(), bare.group().rstrip(".,:)]}")
            is_setting = in_environment or (joint == "=" and (is_flag or before.endswith(("?", "&", ";"))))
            looks_secret = is_setting or (len(value) >= 6 and _NOT_A_WORD.search(value))
            if looks_secret and not _CODE.match(value) and _fits(label, before, value):
                yield at, at + len(value)


def _fits(label: str, before: str, value: str) -> bool:
    if not value or _STAND_IN.fullmatch(value):
        return False
    if label not in _VAGUE:
        return True
    if " " in value or value.startswith("/") or _PAGING.search(before):
        return False
    return len(value) >= 24 or (len(value) >= 8 and not value.isdigit() and bool(_NOT_A_WORD.search(value)))
