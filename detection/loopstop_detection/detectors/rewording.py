"""Asking the same thing in other words."""

from loopstop_detection.detectors.base import Detection, Detector, Judged, listed


class Rewording(Detector):
    """Catches reworded queries, tweaks to a failing command, and a number or tool changed to no effect.

    Spares a batch of different targets that get the same empty answer, different payloads that get the
    same acknowledgement, and any rewording that brings something new.
    """

    name = "rewording"
    watches = "branch"
    names_a_stall = True
    only_stale = True

    def observe(self, judged: Judged) -> Detection | None:
        stall = judged.stall
        enough = stall.attempts.counted >= judged.rules.detectors.rewording.steps
        # With fewer, it is one pass over old calls, or a cycle.
        if not judged.in_branch.counted or not enough or 2 * stall.reworded < stall.attempts.counted:
            return None
        tries = stall.attempts.total
        message = f"{listed(stall.tools)} ran {tries} more times, asked in other ways, with nothing new"
        return Detection(message, stall.attempts.steps)
