"""Every threshold and action, with the values of the `default` preset. docs/policy.md explains each."""

from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    StringConstraints,
    field_validator,
)

Response = Literal["off", "warn", "pause", "kill"]
Mode = Literal["enforce", "observe"]
OnLimit = Literal["wait", "raise"]
AfterPause = Literal["kill", "resume"]
Language = Literal["en", "fr", "zh"]

# TOML has no null, so a limit that does not apply is written "off".
_FROM_OFF = BeforeValidator(lambda value: None if value == "off" else value)
_TO_OFF = PlainSerializer(lambda value: "off" if value is None else value)
Count = Annotated[Annotated[int, Field(ge=0)] | None, _FROM_OFF, _TO_OFF]
Amount = Annotated[Annotated[float, Field(gt=0)] | None, _FROM_OFF, _TO_OFF]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, validate_default=True
    )

    @field_validator("*")
    @classmethod
    def _fits_arithmetic(cls, value: object) -> object:
        # A larger one would pass here and overflow later, in every agent that follows the policy.
        if isinstance(value, int | float) and value > 1e18:
            raise ValueError("Input should be at most 1e18")
        return value


class Repeat(Section):
    action: Response = "kill"
    times: int = Field(5, ge=2)


class Cycle(Section):
    action: Response = "kill"
    steps: int = Field(7, ge=2)
    batch_steps: int = Field(10, ge=2)
    laps: int = Field(3, ge=2)


class Rewording(Section):
    action: Response = "kill"
    steps: int = Field(7, ge=2)


class Retry(Section):
    action: Response = "kill"
    failures: int = Field(9, ge=2)


class EmptyReplies(Section):
    action: Response = "kill"
    times: int = Field(6, ge=2)


class Refusals(Section):
    action: Response = "kill"
    times: int = Field(20, ge=2)


class Hint(Section):
    action: Response = "kill"
    times: int = Field(5, ge=2)
    phrases: list[Annotated[str, StringConstraints(strip_whitespace=True, min_length=2)]] = []


class Delegation(Section):
    action: Response = "kill"
    laps: int = Field(3, ge=2)
    handoffs: int = Field(5, ge=2)


class Courtesies(Section):
    action: Response = "kill"
    times: int = Field(8, ge=2)


class TokenGrowth(Section):
    action: Response = "warn"
    calls: int = Field(30, ge=2)
    tokens_per_call: int = Field(200, ge=1)
    total_tokens: int = Field(750_000, ge=0)


class FanOut(Section):
    action: Response = "warn"
    calls: int = Field(100, ge=2)


class Burst(Section):
    action: Response = "warn"
    calls_per_minute: int = Field(100, ge=1)


class RecentCall(Section):
    action: Response = "off"
    window: int = Field(20, ge=1, le=1000)


class LowProgress(Section):
    action: Response = "off"
    under: float = Field(0.1, gt=0, le=1)
    tries: int = Field(1, ge=1)


class Tension(Section):
    action: Response = "off"
    over: float = Field(0.7, ge=0, lt=1)


class Detectors(Section):
    repeat: Repeat = Repeat()
    cycle: Cycle = Cycle()
    rewording: Rewording = Rewording()
    retry: Retry = Retry()
    empty_replies: EmptyReplies = EmptyReplies()
    refusals: Refusals = Refusals()
    hint: Hint = Hint()
    delegation: Delegation = Delegation()
    courtesies: Courtesies = Courtesies()
    token_growth: TokenGrowth = TokenGrowth()
    fan_out: FanOut = FanOut()
    burst: Burst = Burst()
    recent_call: RecentCall = RecentCall()
    low_progress: LowProgress = LowProgress()
    tension: Tension = Tension()


class SessionBudgets(Section):
    steps: Count = None
    tool_calls: Count = None
    seconds: Amount = None
    tokens: Count = None
    dollars: Amount = None


class RunBudgets(SessionBudgets):
    steps: Count = 2000
    tool_calls: Count = 5000
    seconds: Amount = 604_800
    tokens: Count = 200_000_000
    dollars: Amount = 200
    same_tool: Count = 1500
    retries: Count = 400
    depth: Count = 50


class SpendBudgets(Section):
    dollars_per_hour: Amount = None
    dollars_per_day: Amount = None
    tokens_per_hour: Count = None
    tokens_per_day: Count = None


class UserBudgets(SpendBudgets):
    sessions: Count = None


class Budgets(Section):
    action: Response = "kill"
    run: RunBudgets = RunBudgets()
    session: SessionBudgets = SessionBudgets()
    user: UserBudgets = UserBudgets()
    service: SpendBudgets = SpendBudgets()


class Pacing(Section):
    seconds: float = Field(10, gt=0)
    allowance_seconds: float = Field(3600, ge=0)


class RateLimit(Section):
    calls: Annotated[Annotated[int, Field(ge=1)] | None, _FROM_OFF, _TO_OFF] = None
    seconds: float = Field(60, gt=0)
    action: OnLimit = "wait"
    shared: bool = False
    local_calls: Annotated[Annotated[int, Field(ge=1)] | None, _FROM_OFF, _TO_OFF] = None


class Pause(Section):
    seconds: float = Field(600, gt=0, le=604_800)
    then: AfterPause = "kill"


class Breaker(Section):
    kills: Annotated[Annotated[int, Field(ge=1, le=500)] | None, _FROM_OFF, _TO_OFF] = 5
    seconds: float = Field(300, gt=0, le=604_800)
    share: float = Field(0.5, ge=0, lt=1)
    cooldown_seconds: float = Field(60, gt=0, le=604_800)


class Guards(Section):
    sanitise: bool = False
    warn_model: bool = False
    language: Language = "en"


class Rules(Section):
    """What applies to one step. It is also the shape of an override, where only the keys given count."""

    mode: Mode = "enforce"
    polls: bool = False
    exempt: bool = False
    pacing: Pacing = Pacing()
    detectors: Detectors = Detectors()
    budgets: Budgets = Budgets()
    rate_limit: RateLimit = RateLimit()
    pause: Pause = Pause()
    breaker: Breaker = Breaker()
    guards: Guards = Guards()


class Price(Section):
    """Dollars for a million tokens. Cached tokens cost the same as other input unless it says otherwise."""

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cache_read: float | None = Field(None, ge=0)
    cache_write: float | None = Field(None, ge=0)
