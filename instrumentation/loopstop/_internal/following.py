"""The server's policy, for an agent that was given none of its own."""

from typing import Any

from loopstop._internal.errors import logger
from loopstop_detection.policy import OVERRIDES, PRESETS, Policy, PolicyError, parse_policy
from loopstop_detection.text import printable


class Followed:
    """The policy last heard. It outlasts the connection, and a fork."""

    def __init__(self) -> None:
        self.policy = PRESETS["default"]
        self._text: object = 'extends = "default"\n'

    def hear(self, event: Any) -> None:
        """Each connection brings the policy again, and only a change is taken up."""
        text = event.get("text") if isinstance(event, dict) else None
        if text == self._text:
            return
        try:
            if not isinstance(text, str):
                raise PolicyError("it is not TOML text")
            policy = parse_policy(text.encode())
        except PolicyError as error:
            logger.warning(
                "Loopstop cannot read its server's policy, so only the server judges this agent. "
                "Upgrade Loopstop here. The cause: %s.",
                printable(str(error), 300),
            )
            policy = _judging_nothing(self.policy)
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
