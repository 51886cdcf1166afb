"""The budget of sessions at work, for a user whose sessions are judged at several nodes.

One node may hear of a session's end well after another has seen the next begin. So a place counts against a
later session only once the two are known to have been at work together.
"""

from loopstop_detection.findings import Finding
from loopstop_detection.session import Session
from loopstop_detection.step import Step
from loopstop_processor.cluster.tally import Tally
from loopstop_processor.roster import Roster
from loopstop_processor.user_sessions import Place, UserSessions

# The token, the user and the session.
PlaceName = tuple[str, str, str]

# By then a process has reported the end of an earlier session, and this node has heard.
_REPORTED_NS = 2 * 10**9


class SharedUserSessions(UserSessions):
    def __init__(self, roster: Roster, tally: Tally[PlaceName, Place | None]) -> None:
        super().__init__(roster)
        self._tally = tally

    def observe(self, session_id: str, step: Step, session: Session) -> list[Finding]:
        for (token, user, name), _, place in self._tally.news():
            at_work = self._at_work[token, user] = self._at_work.get((token, user), {})
            if place:
                at_work[name] = place
            else:
                at_work.pop(name, None)
        return super().observe(session_id, step, session)

    def _enter(self, at_work: dict[str, Place], session_id: str, step: Step, limit: int) -> bool:
        since_ns = at_work[session_id].since_ns if session_id in at_work else step.end_ns
        is_reported = step.end_ns - since_ns > _REPORTED_NS
        ahead = sum(
            (other.since_ns, name) < (since_ns, session_id)
            and (
                other.end_ns > since_ns
                or (is_reported and self._roster.works_on(other.process, name) == "yes")
            )
            for name, other in at_work.items()
        )
        if ahead >= limit:
            self._leave(at_work, session_id, step)
            return False
        place = at_work[session_id] = Place(step.process, step.end_ns, since_ns)
        self._tally.note((step.token, step.user, session_id), lambda _: place)
        return True

    def _leave(self, at_work: dict[str, Place], session_id: str, step: Step) -> None:
        super()._leave(at_work, session_id, step)
        self._tally.note((step.token, step.user, session_id), lambda _: None)
