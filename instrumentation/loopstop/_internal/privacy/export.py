"""The form in which a span leaves the process: masked, hashed or as it is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Status

from loopstop._internal.errors import shielded
from loopstop._internal.privacy.hashing import NAMES, hashed
from loopstop._internal.privacy.masking import Masker
from loopstop._internal.settings import Privacy
from loopstop._internal.signing import sign
from loopstop_detection import stamps
from loopstop_detection.findings import Finding, Stop
from loopstop_detection.recent import Recent
from loopstop_detection.seals import Seal
from loopstop_detection.step import CALLS, Kind, Step

_BRANCHES = 4096


@dataclass(slots=True)
class Outgoing:
    """A span on its way out. It is masked when first asked for: on the sending thread, or never."""

    _span: ReadableSpan | None
    _mask: Callable[[ReadableSpan], ReadableSpan] | None = None

    def characters(self) -> int:
        attributes = (self._span.attributes if self._span else None) or {}
        return sum(len(value) for value in attributes.values() if isinstance(value, str))

    def span(self) -> ReadableSpan | None:
        """None if masking failed. The server then sees a gap, and never kills across one."""
        if self._mask and (unmasked := self._span):
            mask, self._span, self._mask = self._mask, None, None
            with shielded("masking a span, which is left out"):
                self._span = mask(unmasked)
        return self._span


@dataclass(slots=True)
class _Told:
    """What masking needs of a step. The step itself would double the memory that a queued span takes."""

    seal: Seal | None
    finding: Finding | None
    stop: Stop | None
    # Those that a reply asks for. Budgets go by their names.
    tools: set[str]


class Export:
    def __init__(self, privacy: Privacy, sinks: list[Callable[[Outgoing], None]]) -> None:
        self._mode = privacy.mode
        self._sinks = sinks
        self._masker = Masker(privacy.patterns)
        # A step is judged by what came before it, so after one mask all of a branch's steps are sealed.
        self._masked_branches: Recent[str, None] = Recent(_BRANCHES)

    def send(self, span: ReadableSpan, step: Step) -> None:
        """`step` is the span as the local engine read and judged it."""
        if not self._sinks:
            return
        with shielded("exporting a span"):
            outgoing = self._outgoing(span, step)
            for sink in self._sinks:
                sink(outgoing)

    def _outgoing(self, span: ReadableSpan, step: Step) -> Outgoing:
        if self._mode == "off":
            return Outgoing(span)
        seal = _seal(step) if step.kind in CALLS else None
        if self._mode == "mask":
            tools = {call.name for call in step.reply.calls} if step.reply else set()
            return Outgoing(span, partial(self._masked, _Told(seal, step.finding, step.stop, tools)))
        name, attributes = hashed(span.attributes or {}, step)
        attributes |= replace(seal, hashed=True).attributes() if seal else {}
        return Outgoing(_rewritten(span, name, attributes, None))

    def _masked(self, told: _Told, span: ReadableSpan) -> ReadableSpan:
        mask, original = self._masker, dict(span.attributes or {})
        seal, finding, stop = told.seal, told.finding, told.stop
        attributes = {
            key: v if key in NAMES else mask.value(key, v, told.tools) for key, v in original.items()
        }
        branch = str(original.get(stamps.BRANCH))
        if seal and (attributes != original or branch in self._masked_branches):
            self._masked_branches[branch] = None
            attributes |= seal.attributes()
        # Only their sentences, or a user's pattern could take the ids that they are known by.
        if finding:
            masked = finding.model_copy(update={"message": mask.text(finding.message)})
            attributes[stamps.FINDING] = masked.model_dump_json()
        if stop:
            attributes[stamps.STOP] = stop.model_copy(
                update={"reason": mask.text(stop.reason)}
            ).model_dump_json()
        description = span.status.description
        return _rewritten(span, mask.text(span.name), attributes, description and mask.text(description))


def _seal(step: Step) -> Seal:
    if step.kind is Kind.MODEL:
        return Seal(characters=step.characters if step.input_tokens is None else None)
    signature = ""
    if step.signature is not None:
        signature = sign(str(step.signature))
    elif step.kind is Kind.TOOL and step.arguments is not None and step.result is not None:
        # This process's policy exempts the tool, and the server's may not.
        signature = sign(repr((step.tool, step.arguments, step.result, step.state)))
    return Seal(signature=signature, reworded=step.reworded, failed=step.failed, not_yet=step.not_yet)


def _rewritten(
    span: ReadableSpan, name: str, attributes: Mapping[str, Any], description: str | None
) -> ReadableSpan:
    return ReadableSpan(
        name=name,
        context=span.context,
        parent=span.parent,
        resource=span.resource,
        attributes=attributes,
        kind=span.kind,
        status=Status(span.status.status_code, description),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )
