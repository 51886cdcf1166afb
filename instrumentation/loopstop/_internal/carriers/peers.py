"""Which hosts are the user's own, going by the name alone: a lookup would block, and could be made to lie."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_NETWORKS = ("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "::1", "fc00::/7")
_NAMES = ("*.localhost", "*.local", "*.internal", "*.svc", "*.home.arpa")
# A resolver takes a bare number for an address, which may be anyone's.
_BARE_NAME = re.compile(r"(?!\d+$|0x[0-9a-f]+$)[a-z0-9_-]+")
_PATTERN = re.compile(r"[a-z0-9_*.-]+")


@dataclass(frozen=True)
class Peers:
    # What each rule matches, and whether that is a peer. The last that matches decides.
    rules: tuple[tuple[str | Network, bool], ...] = ()

    @classmethod
    def of(cls, entries: Iterable[str]) -> "Peers":
        """Raises ValueError for an entry that is no name, address or network."""
        return cls(tuple(_rule(entry) for text in entries for entry in str(text).replace(",", " ").split()))

    def __contains__(self, host: str) -> bool:
        host = host.lower().strip("[]").removesuffix(".")
        try:
            address = ipaddress.ip_address(host)
            address = getattr(address, "ipv4_mapped", None) or address
        except ValueError:
            address = None
        for matched, is_peer in reversed(_DEFAULT.rules + self.rules):
            if fnmatchcase(host, matched) if isinstance(matched, str) else address and address in matched:
                return is_peer
        return bool(_BARE_NAME.fullmatch(host))


def _rule(entry: str) -> tuple[str | Network, bool]:
    host = entry.removeprefix("-").lower()
    try:
        return ipaddress.ip_network(host, strict=False), not entry.startswith("-")
    except ValueError:
        if _PATTERN.fullmatch(host):
            return host, not entry.startswith("-")
    raise ValueError(f"a peer must look like agents.example.com, *.example.com or 10.0.0.0/8, not {entry!r}")


_DEFAULT = Peers.of(_NETWORKS + _NAMES)
