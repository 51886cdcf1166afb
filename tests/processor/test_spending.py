import time
from datetime import UTC, datetime

import pytest

from loopstop_detection.matches import Match, Subject
from loopstop_detection.policy import PolicyError
from loopstop_processor import order_book, spend_ledger
from loopstop_processor.control_file import ControlFile
from loopstop_processor.live import LiveSessions
from loopstop_processor.order_book import OrderBook
from loopstop_processor.spending import SAVE_SECONDS, Spending
from tests.traces import Agent, policy, steps

HOUR, DAY = 3600, 86_400
HOURLY = "budgets.user.tokens_per_hour = 1000\n"


class Timeline:
    """The parts that the pipeline joins, on a clock that the test moves."""

    def __init__(self, path, text):
        self.path, self.policy, self.found = path, policy(text), {}
        self.now = time.time() // DAY * DAY

    def start(self):
        self.file = ControlFile(self.path)
        self.orders = OrderBook(self.file)
        self.spending = Spending(lambda: self.policy, self.orders, lambda: self.now)
        self.live = LiveSessions(self.policy, spending=self.spending)
        return self

    def call(self, tokens, user="ann", ago=0, model="gpt-4o-mini"):
        agent = Agent(f"session {time.monotonic_ns()}").prompt("Go.")
        agent.clock.now = self.now - ago
        agent.reply(
            "Done.", tokens=tokens - 10, seconds=0, **{"enduser.id": user, "gen_ai.request.model": model}
        )
        return agent.spans

    def spend(self, tokens, service="shop", token="", **options):
        return self.arrive(steps(self.call(tokens, **options), service=service), token)

    def arrive(self, some, token=""):
        for step in some:
            step.token = token
            self.live.add(step, self.now - 2)
        for found in self.live.judge(self.now):
            self.found.setdefault(found.finding.id, found.finding)
            if found.finding.stops:
                self.spending.enforce(found.finding.detector, found.step)
        return self.wait(0)

    def wait(self, seconds):
        self.now += seconds
        self.spending.tend()
        return self

    def follow(self, text):
        self.policy = self.live.policy = policy(text)
        return self.wait(0)

    def stops(self, user="ann", service="shop", token=""):
        return bool(self.orders.reaching(Subject("new", service=service, user=user, token=token)))

    def told(self):
        return [(finding.detector, finding.action) for finding in self.found.values()]


@pytest.fixture
def under(tmp_path, monkeypatch):
    made = []

    def start(text):
        made.append(timeline := Timeline(tmp_path / "orders.sqlite3", text))
        monkeypatch.setattr(order_book, "_now", lambda: datetime.fromtimestamp(timeline.now, UTC))
        return timeline.start()

    yield start
    for timeline in made:
        timeline.file.close()


@pytest.mark.parametrize(("period", "seconds"), [("hour", HOUR), ("day", DAY)])
def test_a_user_past_a_budget_is_stopped_until_enough_has_left_the_window(under, period, seconds):
    timeline = under(f"budgets.user.tokens_per_{period} = 1000")
    timeline.spend(600).wait(seconds / 2).spend(400, service="other").spend(900, user="bob")
    assert not timeline.stops()
    timeline.spend(100)
    assert (timeline.stops(), timeline.stops(service="third"), timeline.stops("bob")) == (True, True, False)
    assert timeline.told() == [(f"budget_user_tokens_per_{period}", "kill")]
    assert timeline.wait(seconds / 2 - 1).stops()
    assert not timeline.wait(1).spend(500).stops()
    assert timeline.spend(20).stops()


def test_a_service_is_held_to_its_dollars_whoever_its_users_are(under):
    timeline = under("budgets.service.dollars_per_day = 1\nprices.mine = { input = 1000, output = 1000 }")
    assert not timeline.spend(600, model="mine").spend(600, service="other", model="mine").stops()
    timeline.spend(600, user="", model="mine")
    assert (timeline.stops("bob"), timeline.stops(service="other")) == (True, False)
    assert timeline.orders.standing()[0].reason == "service shop used up its budget of $1.00 a day"


def test_copies_and_a_second_instrumentors_spans_count_once(under):
    timeline = under(HOURLY)
    (inner,) = spans = timeline.call(600)
    outer = type(inner)()
    outer.CopyFrom(inner)
    outer.span_id = inner.parent_span_id
    timeline.arrive(steps(spans)).arrive(steps(spans)).arrive(steps([outer], scope="another"))
    assert not timeline.spend(400).stops()
    assert timeline.spend(20).stops()


def test_an_old_recording_stops_nobody_and_a_clock_that_runs_ahead_for_no_longer_than_an_hour(under):
    timeline = under(HOURLY + "budgets.user.tokens_per_day = 5000")
    timeline.spend(9000, ago=2 * DAY).spend(2000, ago=2 * HOUR).spend(900)
    assert (timeline.stops(), timeline.told()) == (False, [])
    assert timeline.spend(2000, user="bob", ago=-9 * DAY).stops("bob")
    assert not timeline.wait(HOUR).stops("bob")


def test_an_order_goes_on_with_no_break_for_calls_that_ended_after_it(under):
    timeline = under(HOURLY).spend(1100).wait(600).spend(1100)
    assert len(timeline.orders.standing()) == len(timeline.told()) == 1
    assert timeline.wait(HOUR - 601).wait(2).stops()
    assert not timeline.wait(599).stops()


def test_a_release_grants_that_budget_once_more_and_leaves_the_days_count(under):
    timeline = under(HOURLY + "budgets.user.tokens_per_day = 2500").spend(1100)
    timeline.orders.release(timeline.orders.standing()[0].id, "ops")
    assert not timeline.spend(50).spend(1000).stops()
    timeline.spend(400)
    assert {order.detector for order in timeline.orders.standing()} == {
        "budget_user_tokens_per_hour",
        "budget_user_tokens_per_day",
    }


@pytest.mark.parametrize(
    "change",
    [
        "budgets.user.tokens_per_hour = 2000",
        "",
        HOURLY + 'mode = "observe"',
        HOURLY + 'budgets.action = "warn"',
    ],
)
def test_a_policy_that_no_longer_calls_for_the_order_lifts_it_and_keeps_the_count(under, change):
    timeline = under(HOURLY).spend(1500)
    assert (timeline.stops(), timeline.follow(change).stops()) == (True, False)
    assert timeline.wait(1).follow(HOURLY).spend(20).stops()


def test_a_limit_that_is_raised_too_little_ends_the_order_sooner(under):
    timeline = under(HOURLY).spend(900).wait(600).spend(1100).follow("budgets.user.tokens_per_hour = 1500")
    (order,) = timeline.orders.standing()
    assert order.reason == "user ann used up its budget of 1,500 tokens an hour"
    assert not timeline.wait(HOUR - 600).stops()


@pytest.mark.parametrize(
    ("setting", "action"), [('budgets.action = "warn"', "warn"), ('mode = "observe"', "kill")]
)
def test_warning_and_observing_tell_once_a_period_and_order_nothing(under, setting, action):
    timeline = under(HOURLY + setting).spend(1100).spend(1100).wait(HOUR - 1).spend(1100)
    assert (timeline.told(), timeline.stops()) == ([("budget_user_tokens_per_hour", action)], False)
    assert len(timeline.wait(1).spend(1100).told()) == 2


@pytest.mark.parametrize(("then", "killed"), [("kill", True), ("resume", False)])
def test_a_pause_waits_for_a_person_and_then_does_as_the_policy_says(under, then, killed):
    timeline = under(HOURLY + f'budgets.action = "pause"\npause = {{ seconds = 60, then = "{then}" }}')
    ann = Subject(user="ann")
    assert (len(timeline.spend(1100).wait(59).orders.holding(ann)), timeline.stops()) == (1, False)
    assert (timeline.wait(1).orders.holding(ann), timeline.stops()) == ([], killed)


@pytest.mark.parametrize("own", ["budgets.user.tokens_per_hour = 5000", 'mode = "observe"'])
def test_a_service_with_terms_of_its_own_is_not_reached_by_the_general_order(under, own):
    timeline = under(f"{HOURLY}services.research.{own}").spend(1100).spend(3000, service="research")
    assert (timeline.stops(), timeline.stops(service="research")) == (True, False)
    assert timeline.spend(20, service="third").stops(service="third")


def test_a_services_own_budget_for_users_has_its_own_account(under):
    timeline = under(HOURLY + "services.research.budgets.user.tokens_per_hour = 5000")
    timeline.spend(5100, service="research").spend(900)
    assert (timeline.stops(), timeline.stops(service="research")) == (False, True)


def test_the_holders_of_one_token_cannot_spend_the_budget_of_another(under):
    timeline = under(HOURLY).spend(1100, token="red").spend(900, token="blue")
    assert (timeline.stops(token="red"), timeline.stops(token="blue")) == (True, False)


def test_an_exemption_wins(under):
    timeline = under(HOURLY).spend(1100)
    timeline.orders.issue(Match(service="shop"), "a launch", "ops", None, effect="exempt")
    assert (timeline.spend(1100).stops(), timeline.stops(service="other")) == (False, True)


def test_counts_and_orders_outlast_a_crash_and_are_written_in_batches(under):
    timeline = under(HOURLY).spend(1100, user="bob")
    with timeline.file.held() as db:
        before = db.total_changes
    for _ in range(45):
        timeline.spend(20)
    timeline.wait(SAVE_SECONDS)
    with timeline.file.held() as db:
        assert db.total_changes - before == 1
    timeline.file.close()
    assert (timeline.start().spend(100).stops(), timeline.stops("bob")) == (False, True)
    assert timeline.spend(20).stops()
    assert not timeline.follow("").stops("bob")


def test_a_model_with_no_price_is_told_once_a_day_where_dollars_are_limited(under):
    timeline = under(HOURLY).spend(20, model="in-house")
    timeline.follow("budgets.user.dollars_per_hour = 5").spend(20).spend(20, model="in-house")
    (finding,) = timeline.spend(20, model="in-house", user="bob").found.values()
    assert (finding.detector, finding.action) == ("unpriced_model", "warn")
    assert finding.message.startswith("in-house has no price")
    assert len(timeline.wait(DAY).spend(20, model="in-house").found) == 2


def test_the_idlest_account_is_forgotten_and_old_rows_are_deleted(under, monkeypatch):
    monkeypatch.setattr(spend_ledger, "MAX_ACCOUNTS", 2)
    timeline = under(HOURLY).spend(900).spend(900, user="bob").wait(SAVE_SECONDS).spend(900, user="cy")
    assert not timeline.spend(900).stops()
    timeline.wait(SAVE_SECONDS).wait(DAY).spend(20).wait(SAVE_SECONDS)
    with timeline.file.held() as db:
        assert db.execute("SELECT count(*) FROM spend").fetchone()[0] == 1


def test_only_a_service_can_override_these_budgets():
    with pytest.raises(PolicyError, match=r"budgets\.service can be set only for a service"):
        policy("agents.writer.budgets.service.tokens_per_day = 5")
