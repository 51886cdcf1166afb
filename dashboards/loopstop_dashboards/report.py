"""Post-mortems as one HTML file that needs nothing else, and runs no script."""

import base64
import hashlib
from collections.abc import Iterable
from importlib import resources

from markupsafe import Markup

from loopstop_dashboards.rendering import render
from loopstop_detection.postmortem.shapes import PostMortem

_SHEETS = ("base.css", "postmortem.css")


def stand_alone(post_mortems: Iterable[PostMortem]) -> str:
    """Sessions with a loop come first, and of several only the first is open."""
    static = resources.files(__package__).joinpath("static")
    style = "".join(static.joinpath(name).read_text(encoding="utf-8") for name in _SHEETS)
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    ranked = sorted(post_mortems, key=lambda one: (not one.loops, -((one.waste and one.waste.tokens) or 0)))
    return render("report.html", post_mortems=ranked, style=Markup(style), style_hash=style_hash)
