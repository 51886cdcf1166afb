"""Our members of a W3C `baggage` value. Everyone else's are left as they came, to the letter."""

from collections.abc import Mapping
from urllib.parse import quote, unquote

PREFIX = "loopstop."
SESSION = "loopstop.session.id"
# The W3C's limit, and about what a web server takes in one header.
LONGEST = 8000


def read(baggage: str) -> dict[str, str]:
    """Empty unless the value names a session."""
    if SESSION not in baggage or len(baggage) > LONGEST:
        return {}
    pairs = (member.partition(";")[0].partition("=") for member in baggage.split(",") if _is_ours(member))
    members = {key.strip(): unquote(value.strip()) for key, _, value in pairs}
    return members if members.get(SESSION) else {}


def write(members: Mapping[str, str]) -> str:
    return ",".join(f"{key}={quote(value, safe='', errors='replace')}" for key, value in members.items())


def merge(theirs: str, ours: str) -> str:
    """Ours take the place of any that were there, and give way where the whole would be too long."""
    kept = ",".join(member for member in theirs.split(",") if not _is_ours(member))
    merged = ",".join(filter(None, (kept, ours)))
    return merged if len(merged) <= LONGEST else kept


def _is_ours(member: str) -> bool:
    return member.lstrip().startswith(PREFIX)
