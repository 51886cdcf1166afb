"""Going round calls that were all made before."""

from loopstop_detection.detectors.base import Detection, Detector, Judged, listed


class Cycle(Detector):
    """Catches a cycle of any period in any order, edit and revert, and being stuck across several tools.

    Spares going over things seen before once or twice, however many they are: some call has to come a third
    time within the stall. Also spares a round of polls with a wait between rounds.
    """

    name = "cycle"
    watches = "branch"
    names_a_stall = True
    only_stale = True

    def observe(self, judged: Judged) -> Detection | None:
        stall, standing, limits = judged.stall, judged.in_branch, judged.rules.detectors.cycle
        # Agents that repeat a whole batch of calls get themselves out more often, and later.
        needed = limits.batch_steps if 2 * stall.batches >= stall.attempts.counted else limits.steps
        if not standing.counted or stall.attempts.counted < needed or not stall.tools:
            return None
        laps = stall.laps.get(standing.signature or 0)
        # One call alone is a repeat, and has that detector's threshold.
        alone = stall.running is not None and stall.running.total >= stall.attempts.total
        if laps is None or alone or laps.counted - (laps.steps[0] == standing.last_progress) < limits.laps:
            return None
        message = (
            f"the agent went round {len(stall.laps)} earlier calls of {listed(stall.tools)} "
            f"for {stall.attempts.total} steps with nothing new"
        )
        return Detection(message, stall.attempts.steps)
