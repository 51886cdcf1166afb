"""The server's policy, for an agent that was given none of its own."""

from typing import Any

from loopstop._internal.errors import logger
from loopstop_detection.policy import OVERRIDES, PRESETS, Policy, PolicyError, parse_policy
from loopstop_detection.text import printable


class Followed:
    """The policy last heard. It outlasts the connection, and a fork."""

    def __init__(self) -> None:
        self.policy = PRESETS["default"]
        # The server's number for it. 0 before the first is heard, and for one that cannot be read.
        self.version = 0
        self._text: object = 'extends = "default"\n'
        self._is_readable = True

    def hear(self, event: Any) -> None:
        """Each connection brings the policy again, and only a change is taken up."""
        told = event if isinstance(event, dict) else {}
        if (text := told.get("text")) != self._text:
            self._take_up(text)
        version = told.get("version")
        self.version = version if self._is_readable and isinstance(version, int) else 0

    def _take_up(self, text: object) -> None:
        try:
            if not isinstance(text, str):
                raise PolicyError("it is not TOML text")
            policy, self._is_readable = parse_policy(text.encode()), True
        except PolicyError as error:
            logger.warning(
                "Loopstop cannot read its server's policy, so only the server judges this agent. "
                "Upgrade Loopstop here. The cause: %s.",
                printable(str(error), 300),
            )
            policy, self._is_readable = _judging_nothing(self.policy), False
        if policy.hash != self.policy.hash:
            self.policy = policy
        self._text = text


def _judging_nothing(last: Policy) -> Policy:
    """What cannot be read may be just what spares this agent. Guards stop nobody, so they stay."""
    table = last.as_table()
    overrides = [one for kind in OVERRIDES for one in table.get(kind, {}).values()]
    for rules in (table, *overrides):
        for section in (*rules.get("detectors", {}).values(), rules.get("budgets", {})):
            if "action" in section:
                section["action"] = "off"
        # Or the server's orders would be passed over.
        rules["mode"] = "enforce"
    return Policy.model_validate(table)
