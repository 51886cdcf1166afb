"""The budget of sessions that one user may have at work at once. Only the server sees enough to judge it."""

from typing import NamedTuple

from loopstop_detection.detectors.base import Detection
from loopstop_detection.findings import Action, Finding
from loopstop_detection.recent import Recent
from loopstop_detection.session import Session
from loopstop_detection.step import CALLS, Kind, Step
from loopstop_processor.roster import Roster

# Of other senders there are only spans, so silence has to free their places.
_SILENCE_NS = 60 * 10**9
# A process's report of its work can be this far behind its spans.
_UNREPORTED_NS = 3 * 10**9
_USERS = 50_000


class Place(NamedTuple):
    process: str
    end_ns: int
    # In a cluster, when it was taken.
    since_ns: int = 0


class UserSessions:
    """A session is at work from a reply that asks for tools until one that does not, a stop, or its end."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._at_work: Recent[tuple[str, str], dict[str, Place]] = Recent(_USERS)

    def observe(self, session_id: str, step: Step, session: Session) -> list[Finding]:
        if not step.user:
            return []
        rules = session.policy.rules(step.service, step.agent)
        limit = rules.budgets.user.sessions
        # The outermost block has closed, perhaps on an error or on a reply whose tool call was the answer.
        has_ended = bool(step.stop) or (step.kind is Kind.AGENT and step.stamp and not step.stamp.depth)
        if limit is None or rules.budgets.action == "off" or not (step.kind in CALLS or has_ended):
            return []
        before = self._at_work.get((step.token, step.user), {})
        at_work = {name: place for name, place in before.items() if self._is_kept(name, place, step.end_ns)}
        self._at_work[step.token, step.user] = at_work
        if has_ended or (step.kind is Kind.MODEL and not (step.reply and step.reply.calls)):
            self._leave(at_work, session_id, step)
        elif not self._enter(at_work, session_id, step, limit):
            message = f"its user's budget of sessions at work is {limit}, and this is one more"
            detection = Detection(message, [session.judge.mark(step)], "budget_user_sessions")
            return [session.judge.finding(detection, Action(rules.budgets.action), session.run, rules)]
        return []

    def _enter(self, at_work: dict[str, Place], session_id: str, step: Step, limit: int) -> bool:
        if has_room := session_id in at_work or len(at_work) < limit:
            at_work[session_id] = Place(step.process, step.end_ns)
        return has_room

    def _leave(self, at_work: dict[str, Place], session_id: str, step: Step) -> None:
        at_work.pop(session_id, None)

    def _is_kept(self, session_id: str, place: Place, now_ns: int) -> bool:
        works = self._roster.works_on(place.process, session_id)
        if works in ("yes", "gone"):
            return works == "yes"
        return abs(now_ns - place.end_ns) < (_UNREPORTED_NS if works == "no" else _SILENCE_NS)
