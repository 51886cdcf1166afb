"""A loop in plain words."""

from loopstop_detection.detectors.base import listed
from loopstop_detection.postmortem.episodes import Episode
from loopstop_detection.postmortem.shapes import Cost
from loopstop_detection.step import Kind

_MOST_NAMES = 4

_TITLES = {
    "repeat": "{who} repeats {what}",
    "cycle": "{who} goes round {what}",
    "rewording": "{who} rewords calls of {what}",
    "retry": "{who} keeps failing at {what}",
    "hint": "{what} sends {who} round again",
    "recent_call": "{who} repeats {what}",
    "empty_replies": "{who} gets empty replies",
    "refusals": "{who} hammers a rate limit",
    "low_progress": "{who} reports no progress",
    "delegation": "Work goes round {who}",
    "courtesies": "Courtesies go round {who}",
    "token_growth": "The history of {who} keeps growing",
    "fan_out": "{who} fans out",
    "burst": "{who} calls {what} in bursts",
    "tension": "{who} is under tension",
}


def title(detector: str, agents: list[str], tools: list[str]) -> str:
    budget = f"{{who}} uses up its budget of {_braceless(detector.removeprefix('budget_'))}"
    other = budget if detector.startswith("budget_") else f"{_braceless(detector)} in {{who}}"
    return _TITLES.get(detector, other).format(who=names(agents), what=names(tools) if tools else "one reply")


def what_happened(episode: Episode, onset: int, agents: list[str], tools: list[str]) -> str:
    detector, steps = episode.finding.detector, [entry.step for entry in episode.wasted]
    if not steps:
        return f"At step {episode.found_at.number:,}, {episode.finding.message}."
    calls = [step for step in steps if step.kind is Kind.TOOL]
    ran = f"{names(tools)} ran {_more(len(calls))}" if calls else ""
    passes = sum(entry.step.kind is Kind.HANDOFF for entry in episode.wasted)
    passes = max(passes, sum(bool(entry.given_by) for entry in episode.wasted))
    if detector in ("delegation", "courtesies") and passes:
        what = "the same work" if detector == "delegation" else "nothing but courtesies"
        to = "to itself" if len(agents) == 1 else "to each other"
        shape = f"{names(agents)} passed {what} {to} {_more(passes)}"
    elif detector == "repeat" and not calls:
        shape = f"the model gave the same reply {_more(len(steps))}"
    elif detector == "empty_replies":
        shape = f"the model gave {len(steps):,} empty replies"
    elif detector == "retry" and calls:
        shape = f"{names(tools)} failed {count(sum(step.failed for step in calls), 'time')} in a row"
    elif calls and detector in ("repeat", "recent_call", "cycle", "rewording", "hint"):
        shape = f"{ran}{_how(episode)}"
    else:
        shape = episode.finding.message
    return f"From step {onset:,}, {shape}."


def outcome(episode: Episode, end: int, stopped_at: int | None) -> str:
    found_at = episode.found_at.number
    if stopped_at is not None:
        return f"Stopped at step {stopped_at:,}."
    if not episode.wasted:
        return "No stop is on record." if episode.finding.stops else ""
    went_on = f", and went on to step {end:,}" if end > found_at else ", with no stop on record"
    return f"Found at step {found_at:,}{went_on}."


def spent(cost: Cost) -> str:
    if cost.tokens is None:
        return f"{count(cost.steps, 'step')} and {duration(cost.seconds)}; no tokens were reported"
    amount = count(cost.tokens, "token") + ("" if cost.dollars is None else f", {money(cost.dollars)}")
    estimate = " (estimated at four characters a token, where no usage was reported)" * cost.is_estimate
    return f"{'at least ' * cost.is_partial}{amount}{estimate}"


def money(dollars: float) -> str:
    return f"${dollars:,.2f}" if dollars >= 0.01 or not dollars else f"${max(dollars, 0.0001):.4f}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def names(every: list[str]) -> str:
    if len(every) <= _MOST_NAMES:
        return listed(every or ["the agent"])
    return listed([*every[: _MOST_NAMES - 1], f"{len(every) - _MOST_NAMES + 1} others"])


def _how(episode: Episode) -> str:
    calls = [entry.view for entry in episode.wasted if entry.step.kind is Kind.TOOL]
    if episode.finding.detector == "hint":
        return " because its own output said to"
    # An agent that runs out of words goes round those that it has used.
    reworded = sum(call.novelty == "reworded" for call in calls)
    if episode.finding.detector == "rewording" or 2 * reworded >= len(calls):
        return " with reworded arguments and nothing new in the result"
    if len({entry.signature for entry in episode.wasted if entry.step.kind is Kind.TOOL}) > 1:
        return ", going round earlier calls with nothing new"
    noise = ", but for ids, times or the like" * (len({(call.given, call.gave) for call in calls}) > 1)
    return f" with the same arguments and {'error' if calls[-1].failed else 'result'}{noise}"


def _more(times: int) -> str:
    return "once more" if times == 1 else f"{times:,} more times"


def _braceless(name: str) -> str:
    return listed([name.replace("_", " ")]).replace("{", "(").replace("}", ")")
