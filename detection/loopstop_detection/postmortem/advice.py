"""What to change: in the agent if the loop was real, and in the policy if it was not."""

import json
import math
import re

from loopstop_detection.policy import Policy
from loopstop_detection.postmortem.episodes import Episode
from loopstop_detection.postmortem.wording import names
from loopstop_detection.report import Report
from loopstop_detection.rules import Detectors, RunBudgets
from loopstop_detection.step import Kind

_OF_TOOLS = ("repeat", "cycle", "rewording", "retry", "hint", "recent_call")

_ADVICE = {
    "repeat": (
        "The model does not take this result for an answer. Have {tools} say that it is final and what to do "
        "instead, and tell the agent in its prompt when to give up."
    ),
    "polling": (
        "This looks like polling with no wait. Have {tools} wait before it answers, or have the agent sleep "
        "between calls: paced polling is never stopped."
    ),
    "error": (
        "The error does not tell the model that trying again is useless. Have {tools} say whether a failure "
        "is permanent, and retry passing ones in code, with backoff and a limit."
    ),
    "reply": (
        "The code around the model asks again and gets the same answer. Check its exit condition, and tell "
        "the model what was wrong with the last reply."
    ),
    "cycle": (
        "The agent has lost track of what it has tried. Keep a list of attempts and their outcomes in its "
        "context, also through trimming and summaries, and check that no step undoes another."
    ),
    "rewording": (
        "Other words will not find what is not there. Have {tools} say so, and what it does cover, and let "
        "the agent answer that it found nothing."
    ),
    "hint": (
        "The output of {tools} gives orders, and the model obeys. If the tool is yours, reword it. If the "
        "text comes from outside, treat it as an injection and set `guards.sanitise = true`."
    ),
    "empty_replies": (
        "Empty replies are being sent back for another try. Look for a low token limit or a content filter, "
        "and give up after two."
    ),
    "refusals": (
        "The code asks again as soon as it is refused. Wait for `RateLimited.retry_after`, or use "
        '`on_limit="wait"`.'
    ),
    "low_progress": (
        "By its own report, the agent is getting nowhere. Have it change its approach or ask for help."
    ),
    "delegation": (
        "No agent takes this task for its own. Give each kind of task one owner, forbid handing work back to "
        "its sender, and let one agent end the run with what it has."
    ),
    "courtesies": (
        "Nothing ends the conversation. Give it a condition to end on, and let an agent finish without a "
        "reply."
    ),
    "token_growth": (
        "Each request resends a history that keeps growing. Trim or summarise old results, and cache the "
        "prompt."
    ),
    "fan_out": (
        "Each item of a list got its own call. Limit or batch the list, or set this detector's action to "
        "`pause`, so that a person approves it."
    ),
    "burst": ("{tools} is called faster than the policy allows. Batch the calls, or give it a rate limit."),
    "tension": ("Stalls, failures and spent budget add up. See which of them the last steps show."),
}
_SAME_ADVICE = {"retry": "error", "recent_call": "repeat"}
_FOR_A_BUDGET = (
    "No detector named a stall here, so see in the timeline whether the task was large, or whether something "
    "keeps feeding the agent new work."
)


def advice(episode: Episode, tools: list[str]) -> str:
    detector, last = episode.finding.detector, episode.found_at.step
    kind = _SAME_ADVICE.get(detector, detector)
    if kind == "repeat" and not tools:
        kind = "reply"
    elif _is_polling(episode):
        kind = "polling"
    elif kind == "repeat" and last.failed:
        kind = "error"
    return _ADVICE.get(kind, _FOR_A_BUDGET).format(tools=names(tools) if tools else "the tool")


def exemption(episode: Episode, tools: list[str], policy: Policy, report: Report) -> str:
    """As narrow as it can be: by tool if the loop is of tools, and else by service."""
    detector = episode.finding.detector
    if detector in _OF_TOOLS and tools:
        setting = "polls" if _is_polling(episode) else "exempt"
        return "\n\n".join(f"[tools.{_key(tool)}]\n{setting} = true" for tool in tools)
    services = sorted({entry.step.service for entry in (episode.found_at, *episode.wasted)})
    if detector in Detectors.model_fields:
        # Courtesies come round too, so the other detector would take over.
        both = ("courtesies", "delegation") if detector == "courtesies" else (detector,)
        tables = (f"{_of(service)}detectors.{name}" for service in services for name in both)
        return "\n\n".join(f'[{table}]\naction = "off"' for table in tables)
    return _larger_budget(episode, policy, report)


def _larger_budget(episode: Episode, policy: Policy, report: Report) -> str:
    name, step = episode.finding.detector.removeprefix("budget_"), episode.found_at.step
    owner, _, key = name.partition("_")
    if owner in ("user", "service") and re.fullmatch(r"sessions|(dollars|tokens)_per_(hour|day)", key):
        table, name, used = owner, key, 0.0
    elif name in RunBudgets.model_fields:
        table, used = "run" if episode.finding.runs else "session", _used(name, report)
    else:
        return ""
    tool = step.tool or (step.reply.calls[0].name if step.reply and step.reply.calls else "")
    where = _of(step.service)
    for kind, overrides, one in (("agents", policy.agents, step.agent), ("tools", policy.tools, tool)):
        if one in overrides and name in getattr(overrides[one].budgets, table).model_fields_set:
            where = f"{kind}.{_key(one)}."
    limit = getattr(getattr(policy.rules(step.service, step.agent, tool).budgets, table), name, None)
    # Under another policy, the limit that it met is not known here.
    known = (limit or 0) if episode.finding.policy == policy.hash else 0
    value = math.ceil(2 * max(known, used)) or '"off"'
    return f"[{where}budgets.{table}]\n{name} = {value}"


def _used(name: str, report: Report) -> float:
    return {
        "steps": report.llm_calls,
        "seconds": (report.ended_at - report.started_at).total_seconds(),
        "tokens": (report.input_tokens or 0) + (report.output_tokens or 0),
        "dollars": report.dollars or 0,
        **dict.fromkeys(("tool_calls", "same_tool", "retries"), report.tool_calls),
    }.get(name, 0)


def _is_polling(episode: Episode) -> bool:
    step = episode.found_at.step
    return (
        episode.finding.detector == "repeat" and step.kind is Kind.TOOL and step.not_yet and not step.failed
    )


def _of(service: str) -> str:
    return f"services.{_key(service)}." if service else ""


def _key(name: str) -> str:
    """A name from a trace, as a TOML key that is safe to paste and to print."""
    if re.fullmatch(r"[A-Za-z0-9_-]+", name):
        return name
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(name, ensure_ascii=False))
