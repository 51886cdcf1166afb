"""What people are told of a finding or an order: what happened, where to look, and what to type."""

import secrets
import shlex
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal
from urllib.parse import quote

from pydantic import AwareDatetime, BaseModel, Field

from loopstop_detection.orders import Order
from loopstop_detection.text import printable
from loopstop_processor.live import Found

_SLACK_GROUPS = 10
_LONGEST_COMMAND = 200


class Notice(BaseModel):
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    number: int = Field(0, description="Each is higher than the last.")
    at: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    type: Literal[
        "finding", "stop", "kill", "pause", "block", "exempt", "release", "approve", "policy", "refuse"
    ]
    # The detector, or the operator.
    by: str
    service: str = ""
    session: str = ""
    message: str
    link: str
    command: str


def of_finding(found: Found, stopped: bool, url: str) -> Notice:
    why = shlex.quote(found.finding.detector)
    return Notice(
        type="stop" if stopped else "finding",
        by=found.finding.detector,
        service=found.step.service,
        session=found.session,
        message=found.finding.message,
        link=f"{url}/session?id={quote(found.session, safe='')}",
        command=_command("exempt" if stopped else f"kill --reason {why}", found.session),
    )


def of_order(order: Order, released_by: str | None, url: str) -> Notice:
    match, is_pause = order.match, order.effect == "pause"
    undoing = _command("approve" if is_pause else "release", order.id)
    return Notice(
        type=("approve" if is_pause else "release") if released_by else order.effect,
        by=released_by or order.author,
        service=match.service or "",
        session=match.session or "",
        message=f"{match}: {order.reason}",
        link=f"{url}/order?id={order.id}",
        command="loopstop orders" if released_by else undoing,
    )


def _command(name: str, argument: str) -> str:
    """Someone will paste this into a shell, and a session's id is whatever its sender chose."""
    command = f"loopstop {name} {'-- ' * argument.startswith('-')}{shlex.quote(argument)}"
    is_fit = command.isprintable() and "`" not in command and len(command) <= _LONGEST_COMMAND
    return command if is_fit else "loopstop sessions"


_VERBS = {
    "finding": "warns of",
    "stop": "stopped",
    "kill": "ordered a stop to",
    "pause": "paused",
    "block": "refuses new sessions of",
    "exempt": "exempted",
    "approve": "approved",
    "release": "released the order on",
    "policy": "changed the policy:",
    "refuse": "is refused, and the policy stays as it was:",
}


def for_slack(notices: Sequence[Notice]) -> dict[str, object]:
    """One message. Notices of one kind, by one detector in one service, are one entry with a count."""
    groups: dict[tuple[str, ...], list[Notice]] = {}
    # A fleet's findings must not crowd out what a person did.
    for notice in sorted(notices, key=_is_a_detectors):
        key = (notice.type, notice.by, notice.service) if _is_a_detectors(notice) else (notice.id,)
        groups.setdefault(key, []).append(notice)
    shown = list(groups.values())[:_SLACK_GROUPS]
    entries = [_entry(group[0], len(group) - 1) for group in shown]
    if left_out := len(notices) - sum(map(len, shown)):
        entries.append(f"And {left_out} more.")
    # Verbatim, or Slack would make links and mentions of the words in a trace.
    blocks = [
        {"type": "section", "text": {"type": "mrkdwn", "text": one, "verbatim": True}} for one in entries
    ]
    return {"text": f"Loopstop: {', '.join(sorted({notice.type for notice in notices}))}", "blocks": blocks}


def _is_a_detectors(notice: Notice) -> bool:
    return notice.type in ("finding", "stop")


def _entry(notice: Notice, others: int) -> str:
    subject = f"{_code(notice.service or 'an agent', 60)}: " if _is_a_detectors(notice) else ""
    more = f" (and {others} more like it)" if others else ""
    # Slack refuses a whole message for one section of over 3,000 characters.
    link = f"<{notice.link}|Details> " if len(notice.link) < 400 else ""
    what = f"{_code(notice.by, 60)} {_VERBS[notice.type]} {subject}{_code(notice.message, 160)}"
    return f"{what}{more}\n{link}{_code(notice.command, _LONGEST_COMMAND)}"


def _code(text: str, limit: int) -> str:
    plain = printable(printable(text), limit).replace("`", "'")
    return f"`{plain.replace('&', '&amp;').replace('<', '&lt;').replace('>', '&gt;')}`"
