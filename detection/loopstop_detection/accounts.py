"""The accounts that a session's runs keep, to hold against the budgets per run."""

from loopstop_detection.policy import Policy
from loopstop_detection.recent import keep
from loopstop_detection.usage import Usage

_ACCOUNTS = 256
_SHARES = 512


class Accounts:
    """A run has one, and another for each agent or tool that the policy gives a budget of its own."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._accounts: dict[tuple[str, str], Usage] = {}
        # The same by run, agent and tool, since the next policy may divide a run in another way.
        self._shares: dict[tuple[str, str, str], Usage] = {}

    def of(self, run: str, agent: str, tool: str) -> Usage:
        key = (run, self._policy.ledger(agent, tool))
        usage = self._accounts.get(key) or Usage(self._policy.prices)
        keep(self._accounts, key, usage, _ACCOUNTS)
        return usage

    def share(self, run: str, agent: str, tool: str) -> Usage:
        """Whatever is added to an account is added here too."""
        key = (run, agent, tool)
        usage = self._shares.get(key) or Usage(self._policy.prices)
        keep(self._shares, key, usage, _SHARES)
        return usage

    def follow(self, policy: Policy) -> None:
        before, self._policy, shares = self._policy, policy, list(self._shares.items())
        if any(before.ledger(agent, tool) != policy.ledger(agent, tool) for (_, agent, tool), _ in shares):
            self._accounts.clear()
            for key, share in shares:
                self.of(*key).absorb(share)
        for usage in (*self._accounts.values(), *self._shares.values()):
            usage.spend.prices = policy.prices
