"""Circuit breakers: an agent whose runs keep being killed gets no new sessions, until a trial goes well.

An open breaker is an order, so it is kept, pushed, listed, audited and released like any other.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from loopstop_detection.matches import Match, Subject
from loopstop_detection.orders import Order
from loopstop_detection.recent import Recent
from loopstop_detection.rules import Breaker
from loopstop_detection.step import Step
from loopstop_detection.text import printable
from loopstop_processor import audit
from loopstop_processor.order_book import OrderBook
from loopstop_processor.roster import Roster

NAME = "breaker"
_LONGEST_COOLDOWN_SECONDS = 3600
# Older spans are history being sent again. This leaves room for a clock that is wrong.
_HISTORY_SECONDS = 3600
# Time for a trial's last spans to be judged, and for its process to have reported.
_SETTLING_SECONDS = 3
_AGENTS = 2000
_RUNS = 500
_SESSIONS = 100_000

# The token, the service and the agent.
Key = tuple[str, str, str]


@dataclass(slots=True)
class _Run:
    heard_at: float = 0
    killed: bool = False


@dataclass(slots=True)
class Trial:
    session: str
    began: float = field(default_factory=time.monotonic)
    heard_at: float = field(default_factory=time.monotonic)
    process: str = ""
    is_audited: bool = False


class Breakers:
    """For the pipeline's thread, but for `admits`."""

    def __init__(self, rules: Callable[[str, str], Breaker], orders: OrderBook, roster: Roster) -> None:
        self._rules, self._orders, self._roster = rules, orders, roster
        self._runs: Recent[Key, Recent[tuple[str, str], _Run]] = Recent(_AGENTS)
        self._is_healthy: Recent[tuple[Key, str], bool] = Recent(_SESSIONS)
        self._open = {key_of(order): order for order in orders.standing() if order.effect == "block"}
        self._trials: dict[str, Trial] = {}

    def admits(self, order: Order, subject: Subject, may_be_trial: bool) -> bool:
        """Whether this session may pass an open breaker: it was at work already, or it is the trial."""
        if self._is_healthy.get((key_of(order), subject.session)):
            return True
        if may_be_trial and subject.session and not order.waits(datetime.now(UTC)):
            self._trials.setdefault(order.id, Trial(subject.session))
        trial = self._trials.get(order.id)
        return trial is not None and trial.session == subject.session

    def note_call(self, session: str, run: str, step: Step) -> None:
        self._note(session, run, step, killed=False)

    def note_kill(self, session: str, run: str, step: Step) -> None:
        if self._note(session, run, step, killed=True):
            self._weigh_kill((step.token, step.service, step.agent), session)

    def _weigh_kill(self, key: Key, session: str) -> None:
        if (rules := self._rules(*key[1:])).kills is None:
            return
        if order := self._standing(key):
            if (trial := self._trials.get(order.id)) and trial.session == session and order.waits_until:
                cooldown = 2 * (order.waits_until - order.created_at).total_seconds()
                longest = max(rules.cooldown_seconds, _LONGEST_COOLDOWN_SECONDS)
                self._audit(order, trial)
                # The new order comes first, so that nothing slips through between the two.
                self._trip(key, "its trial was killed too", min(cooldown, longest), rules, order.id)
                self._orders.release(order.id, NAME, "its trial was killed, and a longer block follows")
                del self._trials[order.id]
            return
        recent = [
            one for one in self._runs.get(key, {}).values() if time.monotonic() - one.heard_at < rules.seconds
        ]
        kills = sum(one.killed for one in recent)
        if kills >= rules.kills and kills > rules.share * len(recent):
            cause = f"{kills} of its {len(recent)} runs in the last {rules.seconds:g} s were killed"
            self._trip(key, cause, rules.cooldown_seconds, rules)

    def tend(self) -> None:
        """Close the breakers whose time has come."""
        for key in list(self._open):
            if (order := self._standing(key)) is None:
                continue
            if trial := self._trials.get(order.id):
                self._audit(order, trial)
            if reason := self._reason_to_close(order, trial, self._rules(*key[1:])):
                self._orders.release(order.id, NAME, reason)

    def _audit(self, order: Order, trial: Trial) -> None:
        """Not in `admits`, which runs on the event loop."""
        if not trial.is_audited:
            note = audit.Note("trial", NAME, f"session {trial.session} was let through", order.id)
            self._orders.journal.commit(note)
            trial.is_audited = True

    def _note(self, session: str, run: str, step: Step, killed: bool) -> bool:
        """Returns whether this is news of a kill."""
        if not step.service or time.time() - step.end_ns / 1e9 > _HISTORY_SECONDS:
            return False
        return self._count(
            (step.token, step.service, step.agent), session, run, step.process, killed, time.monotonic()
        )

    def _count(self, key: Key, session: str, run: str, process: str, killed: bool, now: float) -> bool:
        order = self._standing(key)
        entry = self._runs.fetch(key, _no_runs).fetch((session, run), _Run)
        is_news = killed and not entry.killed
        entry.heard_at, entry.killed = now, entry.killed or killed
        self._is_healthy[key, session] = not entry.killed
        if order and (trial := self._trials.get(order.id)) and trial.session == session:
            trial.heard_at, trial.process = now, process
        return is_news

    def _standing(self, key: Key) -> Order | None:
        """A breaker that has closed, by whoever's doing, counts afresh."""
        order = self._open.get(key)
        if order and not self._orders.stands(order):
            del self._open[key]
            self._trials.pop(order.id, None)
            self._runs.pop(key, None)
            return None
        return order

    def _trip(self, key: Key, cause: str, cooldown: float, rules: Breaker, replaces: str = "") -> None:
        token, service, agent = key
        whom = printable(service if agent in ("", service) else f"{agent} in {service}", 200)
        self._open[key] = self._orders.issue(
            Match(service=service, agent=agent or None),
            f"the circuit breaker of {whom} is open, because {cause}",
            NAME,
            # `tend` closes it sooner. This is for agents that have lost the server.
            cooldown + 3 * rules.seconds,
            effect="block",
            detector=NAME,
            waits_seconds=cooldown,
            token=token or None,
            replaces=replaces,
        )

    def _reason_to_close(self, order: Order, trial: Trial | None, rules: Breaker) -> str:
        if rules.kills is None:
            return "the policy has switched it off"
        if trial is None:
            waited = datetime.now(UTC) - (order.waits_until or order.created_at)
            return "no session came to try it" if waited.total_seconds() > rules.seconds else ""
        now = time.monotonic()
        works = self._roster.works_on(trial.process, trial.session)
        patience = rules.cooldown_seconds if works == "unknown" else 0
        has_ended = works != "yes" and now - trial.heard_at > max(patience, _SETTLING_SECONDS)
        return "its trial was not killed" if has_ended or now - trial.began > rules.seconds else ""


def _no_runs() -> Recent[tuple[str, str], _Run]:
    return Recent(_RUNS)


def key_of(order: Order) -> Key:
    return order.token or "", order.match.service or "", order.match.agent or ""
