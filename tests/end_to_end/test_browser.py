"""The dashboard in a real Chromium."""

import itertools
import os
import re
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from loopstop.testing import call
from tests.dashboards.test_report import HOSTILE, hostile
from tests.detection.test_postmortem import begun, reworded
from tests.processes import AGENT, eventually
from tests.traces import Agent, stamped

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
# Read now, since the tests' own environment has none of these variables.
IS_NEEDED = bool(os.environ.get("LOOPSTOP_NEEDS_BROWSER"))

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    """A test fails on any error of a script, breach of the security policy, or request to another host."""
    if not CHROMIUM:
        (pytest.fail if IS_NEEDED else pytest.skip)("there is no Chromium: apt-get install chromium")
    faults = []
    with sync_playwright() as playwright:
        opened = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        opened.set_default_timeout(60_000)
        opened.on("pageerror", faults.append)
        opened.on("dialog", faults.append)
        opened.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        opened.on(
            "request",
            lambda asked: re.match(r"file:|http://127\.0\.0\.1:", asked.url) or faults.append(asked),
        )
        yield opened
    assert faults == []


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def test_from_a_live_looping_agent_through_its_page_to_a_kill_and_a_release(
    page, own_server, scripted, spawn
):
    server, laps = own_server(), threading.Semaphore(8)

    def loop(_):
        laps.acquire(timeout=170)
        return call("search_web", query="acme")

    page.goto(server.url)
    expect(page.get_by_role("heading", name="Connect a first agent")).to_be_visible()
    model = scripted(loop)
    options = ("--observe", "--url", server.url, "--service", "searcher")
    agent = spawn("run", *options, "--", *AGENT, env=model.environment)
    row = page.get_by_role("row").filter(has_text="searcher")
    expect(row).to_contain_text("working")
    row.get_by_role("link").click()

    summary = page.get_by_label("Summary")
    expect(summary).to_contain_text("From step 3, search_web ran 7 more times with the same arguments")
    page.get_by_text("Steps 3 to 16: 2 steps, 7 times").click()
    expect(page.locator(".in-loop .opened")).to_contain_text("Laps 2 to 7")
    laps.release(2)
    expect(summary).to_contain_text("ran 9 more times")
    expect(page.locator(".in-loop .opened")).to_contain_text("Laps 2 to 9")
    session_page = page.url

    page.get_by_role("button", name="Kill session").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text("It would reach 1 session at work")
    button(dialog, "Kill").click()
    assert server.get("/orders") == []
    page.keyboard.type("it is stuck")
    page.keyboard.press("Enter")
    expect(page.get_by_text("0 of 1 confirmed stopped")).to_be_visible()
    expect(page.get_by_role("row").filter(has_text="stopping")).to_be_visible()
    laps.release()
    expect(page.get_by_text("1 of 1 confirmed stopped")).to_be_visible()
    assert (agent.wait(60), len(model.requests)) == (3, 11)

    page.goto(session_page)
    expect(summary).to_contain_text("Stopped at step 21.")
    standing = page.get_by_label("Standing orders")
    for place in ("Fleet", "Sessions", "Orders", "Loops"):
        page.get_by_role("link", name=place, exact=True).click()
        expect(standing).to_contain_text("it is stuck")
    expect(page.get_by_role("link", name="searcher repeats search_web")).to_be_visible()
    button(standing, "Release").click()
    page.keyboard.type("it is mended")
    page.keyboard.press("Enter")
    expect(standing).not_to_contain_text("it is stuck")
    assert [(one["action"], one["reason"]) for one in server.get("/audit", limit=2)] == [
        ("release", "it is mended"),
        ("kill", "it is stuck"),
    ]

    server.stop()
    expect(page.get_by_text("The server is not answering")).to_be_visible()


def test_a_viewer_signs_in_to_look_and_an_operator_to_work_the_fleet_switch(page, own_server):
    secrets = {role: f"the-secret-of-the-{role}" for role in ("viewer", "operator")}
    server = own_server(
        env={f"LOOPSTOP_{role.upper()}_TOKENS": f"{role}-1:{secrets[role]}" for role in secrets}
    )

    def sign_in(secret):
        page.get_by_label("Token").fill(secret)
        page.keyboard.press("Enter")

    page.goto(f"{server.url}/orders")
    sign_in("a guess")
    expect(page.get_by_role("alert")).to_contain_text("does not know that token")
    sign_in(secrets["viewer"])
    expect(page.get_by_role("heading", name="Audit log")).to_be_visible()
    expect(button(page, "Kill switch")).to_have_count(0)
    button(page, "Sign out").click()

    sign_in(secrets["operator"])
    button(page, "Kill switch").click()
    page.get_by_label("Everything").check()
    page.get_by_label("Pause, and kill").check()
    page.get_by_label("Reason", exact=True).fill("a drill")
    button(page, "Pause everything").click()
    expect(page.get_by_role("heading", name="Pause on everything")).to_be_visible()
    page.get_by_role("link", name="Orders").click()
    button(page.get_by_role("table").first, "Approve").click()
    button(page.get_by_role("dialog"), "Approve").click()
    expect(page.get_by_role("row").filter(has_text="approve")).to_contain_text("operator-1")
    assert secrets["operator"] not in str(page.context.cookies())


def test_hostile_text_stays_text_fits_a_phone_and_can_be_killed_by_its_name(page, server, tmp_path):
    agent = hostile()
    name = f"{HOSTILE}\n{'x' * 200}"
    for span in agent.spans:
        span.attributes[0].value.string_value = name
    server.send(stamped(agent.spans), service=HOSTILE)
    eventually(lambda: any(group["service"] == HOSTILE for group in server.get("/loops")))
    page.set_viewport_size({"width": 375, "height": 700})
    page.emulate_media(color_scheme="dark")

    def is_sound():
        expect(page.locator("main")).to_contain_text("<script>alert(1)")
        assert page.locator("main img, main script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 375

    for path in ("/", "/loops", "/orders", "/sessions?q=onerror"):
        page.goto(server.url + path)
        is_sound()
    page.get_by_role("row").get_by_role("link").first.click()
    page.locator(".in-loop summary").click()
    expect(page.locator(".in-loop .opened")).to_contain_text("Lap 2")
    is_sound()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    download.value.save_as(tmp_path / "report.html")

    page.get_by_role("button", name="Kill session").click()
    page.keyboard.type(HOSTILE[:30])
    page.keyboard.press("Enter")
    page.wait_for_url("**/order?id=*")
    is_sound()
    assert server.get("/audit", limit=1)[0]["order"]["match"]["session"] == name

    page.goto((tmp_path / "report.html").as_uri())
    is_sound()
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(14, 17, 22)"


def test_sessions_are_searched_and_paged_by_keyboard_with_the_filters_in_the_address(
    page, server, session_id
):
    spans = [Agent(f"{session_id}-{number}").loop(1).spans for number in range(55)]
    server.send(list(itertools.chain(*spans)))
    long = reworded(begun(session=f"{session_id}-long"), 24)
    for lap in range(60):
        long.step("search_web", {"query": "acme third quarter revenue" + "!" * (lap % 2)}, "No results.")
    server.send(stamped(long.spans))
    page.goto(server.url)
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.get_by_role("searchbox").blur()
    page.keyboard.press("/")
    page.keyboard.type(session_id)
    page.keyboard.press("Enter")
    page.wait_for_url(f"**/sessions?q={session_id}")
    expect(page.locator("tbody tr")).to_have_count(50)
    page.get_by_role("link", name="Older").press("Enter")
    expect(page.locator("tbody tr")).to_have_count(6)

    page.goto(f"{server.url}/sessions?q={session_id}&verdict=kill")
    page.get_by_role("link", name=f"{session_id}-long").press("Enter")
    page.locator(".in-loop summary").press("Enter")
    button(page, "Show more").press("Enter")
    expect(page.locator(".in-loop .lap-head").last).to_contain_text("Lap 83")


def test_the_page_of_a_wrong_address_keeps_up_with_orders(page, own_server):
    server = own_server()
    page.goto(f"{server.url}/sessions?since=2d")
    server.kill("given later", all=True)
    expect(page.get_by_label("Standing orders")).to_contain_text("given later")
    expect(page.get_by_text("The server is not answering")).to_be_hidden()
