"""The budget of sessions that one user may have at work at once. Only the server sees enough to judge it."""

from loopstop_detection.detectors.base import Detection
from loopstop_detection.findings import Action, Finding
from loopstop_detection.recent import Recent
from loopstop_detection.session import Session
from loopstop_detection.step import CALLS, Kind, Step

# A process that dies says nothing, so silence has to free its place.
_SILENCE_NS = 60 * 10**9
_USERS = 50_000


class UserSessions:
    """A session is at work from a reply that asks for tools until one that does not, or a stop."""

    def __init__(self) -> None:
        self._at_work: Recent[str, dict[str, int]] = Recent(_USERS)

    def observe(self, session_id: str, step: Step, session: Session) -> list[Finding]:
        if not step.user:
            return []
        rules = session.policy.rules(step.service, step.agent)
        limit = rules.budgets.user.sessions
        if limit is None or rules.budgets.action == "off" or not (step.kind in CALLS or step.stop):
            return []
        before = self._at_work.get(step.user, {})
        at_work = {name: at for name, at in before.items() if abs(step.end_ns - at) < _SILENCE_NS}
        self._at_work[step.user] = at_work
        if step.stop or (step.kind is Kind.MODEL and not (step.reply and step.reply.calls)):
            at_work.pop(session_id, None)
        elif session_id in at_work or len(at_work) < limit:
            at_work[session_id] = step.end_ns
        else:
            message = f"its user already has {len(at_work)} sessions at work, and the budget is {limit}"
            detection = Detection(message, [session.judge.mark(step)], "budget_user_sessions")
            return [session.judge.finding(detection, Action(rules.budgets.action), session.run, rules)]
        return []
