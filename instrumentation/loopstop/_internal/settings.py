"""What the library is to do, from arguments first and the environment second."""

import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from loopstop._internal.carriers.peers import Peers
from loopstop._internal.following import Followed
from loopstop._internal.lifecycle import flag
from loopstop_detection.policy import PRESETS, Policy, PolicyError, parse_policy

DEFAULT_URL = "http://127.0.0.1:4318"
NO_SERVER = "off"
_PRIVACY_MODES = ("mask", "hash", "off")
_SHORTEST_KEY = 16

StrPath = str | os.PathLike[str]
Pattern = str | re.Pattern[str]


@dataclass(frozen=True)
class Privacy:
    mode: str = "mask"
    patterns: tuple[re.Pattern[str], ...] = ()
    # None means one that this process makes up.
    key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Settings:
    # None means that it follows the server's.
    own_policy: Policy | None
    service: str
    observe: bool = False
    # One server, the nodes of a cluster, or none.
    urls: tuple[str, ...] = ()
    # With no URL given, a server is used if one is at the default address, and not missed if none is.
    url_is_default: bool = False
    token: str | None = None
    record: Path | None = None
    fail_closed: bool = False
    privacy: Privacy = Privacy()
    peers: Peers = field(default_factory=Peers)
    followed: Followed = field(default_factory=Followed, compare=False)

    @property
    def policy(self) -> Policy:
        """The one in force. It may change at any time, so read it at each use."""
        return self.own_policy or self.followed.policy

    def observes(self, agent: str = "") -> bool:
        return self.observe or self.policy.rules(self.service, agent).mode == "observe"


def read_settings(
    url: str | None = None,
    token: str | None = None,
    policy: StrPath | None = None,
    service: str | None = None,
    observe: bool | None = None,
    record: StrPath | None = None,
    fail_closed: bool | None = None,
    privacy: str | None = None,
    mask: Pattern | Iterable[Pattern] = (),
    signing_key: str | None = None,
    peers: Iterable[str] = (),
) -> Settings:
    """Raises ValueError, with a message for the user, for a setting that cannot work."""
    url = url or os.environ.get("LOOPSTOP_URL")
    record = record or os.environ.get("LOOPSTOP_RECORD")
    policy = policy or os.environ.get("LOOPSTOP_POLICY")
    return Settings(
        own_policy=load_policy(policy) if policy else None,
        observe=flag("LOOPSTOP_OBSERVE") if observe is None else observe,
        service=service or os.environ.get("OTEL_SERVICE_NAME") or _service_of_program(),
        urls=() if url == NO_SERVER else checked_urls(url or DEFAULT_URL),
        url_is_default=not url,
        token=token or os.environ.get("LOOPSTOP_TOKEN") or None,
        record=Path(record).absolute() if record else None,
        fail_closed=flag("LOOPSTOP_FAIL_CLOSED") if fail_closed is None else fail_closed,
        privacy=_read_privacy(privacy, mask, signing_key),
        peers=Peers.of(
            [os.environ.get("LOOPSTOP_PEERS", ""), *([peers] if isinstance(peers, str) else peers)]
        ),
    )


def _read_privacy(mode: str | None, mask: Pattern | Iterable[Pattern], key: str | None) -> Privacy:
    mode = (os.environ.get("LOOPSTOP_PRIVACY") or "mask") if mode is None else mode
    if mode not in _PRIVACY_MODES:
        raise ValueError(f"privacy must be one of {', '.join(_PRIVACY_MODES)}, not {mode!r}")
    key = key or os.environ.get("LOOPSTOP_SIGNING_KEY") or None
    if key is not None and (not isinstance(key, str) or len(key) < _SHORTEST_KEY):
        raise ValueError(f"the signing key must be a text of at least {_SHORTEST_KEY} characters")
    given = list(mask) if isinstance(mask, Iterable) and not isinstance(mask, str | bytes) else [mask]
    # These add up: a program's own patterns must not switch off those of whoever runs it.
    patterns = [*filter(None, os.environ.get("LOOPSTOP_MASK", "").splitlines()), *given]
    return Privacy(mode, tuple(map(_checked_pattern, patterns)), key)


def _checked_pattern(pattern: Pattern) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
        matches_nothing = compiled.search("")
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot use the mask pattern {pattern!r}: {error}") from None
    if matches_nothing:
        raise ValueError(f"cannot use the mask pattern {pattern!r}: it matches the empty text")
    return compiled


def load_policy(name_or_file: StrPath) -> Policy:
    if isinstance(name_or_file, str) and name_or_file in PRESETS:
        return PRESETS[name_or_file]
    try:
        return parse_policy(Path(name_or_file).read_bytes())
    except FileNotFoundError:
        raise PolicyError(
            f"the policy {name_or_file} is no file and no preset ({', '.join(PRESETS)})"
        ) from None
    except OSError as error:
        raise PolicyError(f"cannot read the policy {name_or_file}: {error.strerror}") from None
    except PolicyError as error:
        raise PolicyError(f"cannot use the policy {name_or_file}: {error}") from None


def checked_urls(text: str) -> tuple[str, ...]:
    if not isinstance(text, str):
        raise ValueError(f"url must be a text, with commas between several URLs, not {text!r}")
    urls = text.replace(",", " ").split() or [text]
    return tuple(dict.fromkeys(map(checked_url, urls)))


def checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound:
        raise ValueError(f"the server's URL must look like {DEFAULT_URL}, not '{url}'")
    return url.rstrip("/")


def _service_of_program() -> str:
    for attribute in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(","):
        key, _, value = attribute.partition("=")
        if key.strip() == "service.name" and value.strip():
            return value.strip()
    program = Path(sys.argv[0] if sys.argv else "")
    name = program.parent.name if program.stem == "__main__" else program.stem
    return name if name and not name.startswith("-") else "python"
