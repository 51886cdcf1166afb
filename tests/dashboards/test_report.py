from html.parser import HTMLParser

import pytest

from loopstop_dashboards import folds
from tests.detection.test_postmortem import begun, examined, reworded
from tests.processes import loopstop
from tests.traces import Agent, protobuf

HOSTILE = "\"'><script>alert(1)</script><img src=x onerror=alert(1)>{{7*7}}`\x1b[2J\u202e"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def analyzed_as(tmp_path):
    def run(form, *agents, **options):
        (tmp_path / "trace").write_bytes(protobuf([span for one in agents for span in one.spans], **options))
        done = loopstop("analyze", tmp_path / "trace", "--format", form)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def hostile():
    agent = Agent(HOSTILE, name=HOSTILE).prompt(HOSTILE)
    agent.extra = {"gen_ai.request.model": HOSTILE}
    for lap in range(6):
        agent.step(HOSTILE, {HOSTILE: HOSTILE}, HOSTILE, text=f"{HOSTILE} {lap}", tokens=90)
    return agent


def test_the_file_and_the_terminal_tell_the_same(analyzed_as):
    agent = reworded(begun())
    found = examined(agent)
    (loop,) = found.loops
    for shown in (Page(analyzed_as("html", agent)).text, analyzed_as("text", agent)):
        flat = " ".join(shown.lower().split())
        for part in (found.summary, found.timeline[-1].label, loop.trigger.text, loop.advice, loop.exemption):
            assert " ".join(part.lower().split()) in flat
        assert ("onset, step 5" in flat, "found, step 18" in flat, "lap 2" in flat) == (True, True, True)


def test_the_file_loads_nothing_and_a_traces_text_stays_text(analyzed_as):
    html = analyzed_as("html", hostile(), Agent("healthy").loop(1), service=HOSTILE)
    page = Page(html)
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href", "style", "onerror"}
    assert ("default-src 'none'" in html, "<script>alert(1)" in page.text) == (True, True)
    for shown in (html, analyzed_as("text", hostile(), service=HOSTILE)):
        assert not {"\x1b", "\u202e"} & set(shown)


def test_a_long_fold_comes_in_pages_that_leave_nothing_out():
    found = examined(reworded(begun(), 20))
    for stretch in (found.timeline[-1], found.timeline[-1].model_copy(update={"period": None})):
        start, seen = 1, []
        while start:
            page = folds.of(stretch, found.steps, start, most=7)
            seen += [*page.whole, *(step for laps in page.laps for step in laps.steps)]
            start = page.more_from
        assert [step.number for step in seen] == stretch.numbers


def test_a_kill_verdict_says_when_nothing_was_stopped(analyzed_as):
    assert "no stop on record" in Page(analyzed_as("html", reworded(begun()))).text
    assert "no stop on record" not in Page(analyzed_as("html", Agent().loop(1))).text
