"""The server's tokens, and who holds each."""

import hmac
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self, get_args

from loopstop_processor.errors import CannotStart

Role = Literal["agent", "viewer", "operator"]

PASS_SECONDS = 12 * 3600

_ENTRY = re.compile(r"([\w.@-]{1,64}):([!-~]{16,})", re.ASCII)


@dataclass(frozen=True)
class Holder:
    role: Role
    # Empty for LOOPSTOP_TOKEN, and where there are no tokens.
    name: str = ""

    @property
    def agent_name(self) -> str:
        """What is found in an agent's spans stops only the holders of its token's name."""
        return self.name if self.role == "agent" else ""


@dataclass(frozen=True)
class Tokens:
    holders: Mapping[bytes, Holder] = field(repr=False)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        """Raises CannotStart, and never quotes a secret."""
        holders = {}
        if secret := environment.get("LOOPSTOP_TOKEN"):
            holders[secret.encode(errors="replace")] = Holder("operator")
        for role in get_args(Role):
            variable = f"LOOPSTOP_{role.upper()}_TOKENS"
            for number, entry in enumerate(environment.get(variable, "").replace(",", " ").split(), start=1):
                if not (parts := _ENTRY.fullmatch(entry)):
                    raise CannotStart(
                        f"entry {number} of {variable} must be NAME:SECRET, "
                        "with a secret of 16 characters or more"
                    )
                # An agent's LOOPSTOP_TOKEN, left in the server's shell, would allow everything.
                if parts[2].encode() in holders:
                    raise CannotStart(
                        f"the secret of {parts[1]} in {variable} is also another entry's, or LOOPSTOP_TOKEN"
                    )
                holders[parts[2].encode()] = Holder(role, parts[1])
        if holders and all(holder.role != "operator" for holder in holders.values()):
            raise CannotStart("no token could give or release an order: set LOOPSTOP_OPERATOR_TOKENS too")
        return cls(holders)

    def __bool__(self) -> bool:
        return bool(self.holders)

    def holder_of(self, authorization: str) -> Holder | None:
        scheme, _, given = authorization.partition(" ")
        offered = given.strip().encode(errors="replace")
        fitting = [holder for secret, holder in self.holders.items() if hmac.compare_digest(secret, offered)]
        return fitting[0] if fitting and scheme.lower() == "bearer" else None

    def pass_for(self, secret: str) -> str:
        """What a browser keeps in place of the token. It outlasts a restart, and ends with the token."""
        return _signed(secret.encode(errors="replace"), str(int(time.time()) + PASS_SECONDS))

    def holder_of_pass(self, given: str) -> Holder | None:
        until = given.partition(".")[0]
        if not re.fullmatch(r"[0-9]{1,12}\.[0-9a-f]{64}", given) or int(until) < time.time():
            return None
        signers = (
            one for secret, one in self.holders.items() if hmac.compare_digest(_signed(secret, until), given)
        )
        return next(signers, None)


def _signed(secret: bytes, until: str) -> str:
    return f"{until}.{hmac.digest(secret, f'dashboard until {until}'.encode(), 'sha256').hex()}"
