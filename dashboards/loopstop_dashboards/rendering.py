"""The one way from data to HTML. Every value is escaped, and no template may say otherwise."""

import re
from datetime import UTC, datetime
from functools import cache
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from loopstop_dashboards import chart, folds, graph
from loopstop_detection.postmortem import wording
from loopstop_detection.postmortem.timeline import gist

# Controls, marks that turn text round or hide in it, and lone surrogates.
_UNSEEN = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CODE = re.compile(r"`([^`]+)`")


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(**values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("loopstop_dashboards"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "number": "{:,}".format,
        "counted": wording.count,
        "money": wording.money,
        "duration": wording.duration,
        "moment": _moment,
        "with_code": _with_code,
        "gist": gist,
        "short": _short,
    }
    environment.globals |= {"chart_of": chart.of, "graph_of": graph.of, "fold_of": folds.of, "link": _link}
    return environment


def _visible(value: object) -> object:
    if type(value) is not str or value.isprintable():
        return value
    return _UNSEEN.sub(lambda found: found[0].encode("unicode_escape").decode(), value.replace("\r\n", "\n"))


def _moment(at: datetime) -> Markup:
    """In UTC. The dashboard's script turns it into the reader's own time."""
    at = at.astimezone(UTC)
    return Markup('<time datetime="{}">{}</time>').format(at.isoformat(), f"{at:%Y-%m-%d %H:%M:%S} UTC")


def _short(number: float) -> str:
    for size, mark in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= max(size, 10_000):
            return f"{number / size:,.{1 if number < 100 * size else 0}f}{mark}"
    return f"{number:,.0f}"


def _link(path: str, **query: object) -> str:
    given = {key: value for key, value in query.items() if value is not None}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path


def _with_code(text: str) -> Markup:
    parts = _CODE.split(text)
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else escape(part)
        for index, part in enumerate(parts)
    )
