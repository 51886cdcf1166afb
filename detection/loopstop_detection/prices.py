"""What model calls cost, by the policy's own prices or else by the table inside genai-prices."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from loopstop_detection.rules import Price
from loopstop_detection.step import Step

# Dollars for a million tokens, above every price in the table.
_DEAREST = 1000
_PUT_OFF = 256
_HOUR_NS = 3600 * 10**9
_UNPRICED_MODELS = 8
_NONE: frozenset[str] = frozenset()
_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")

# From the dearest down: the input tokens past which a tier applies, and its rates.
_Tiers = list[tuple[int, list[float | None]]]


class Charge(NamedTuple):
    model: str
    provider: str
    hour: int
    input: int
    output: int
    cache_read: int
    cache_write: int

    @classmethod
    def of(cls, step: Step, sent: int, said: int) -> "Charge":
        hour = step.start_ns // _HOUR_NS
        return cls(
            step.model, step.provider, hour, sent, said, step.cache_read_tokens, step.cache_write_tokens
        )


class Spend:
    """A running total. The table takes megabytes, so it is not loaded until the answer could matter."""

    __slots__ = ("_dollars", "_waiting", "_waiting_tokens", "prices", "unpriced")

    def __init__(self, prices: Mapping[str, Price]) -> None:
        self.unpriced = _NONE
        self.prices = prices
        self._dollars = 0.0
        self._waiting: list[Charge] = []
        self._waiting_tokens = 0

    def add(self, charge: Charge) -> None:
        if self.prices and (price := self._own_price(charge.model)):
            self._dollars += _cost(charge, price.input, price.output, price.cache_read, price.cache_write)
            return
        self._waiting.append(charge)
        self._waiting_tokens += charge.input + charge.output
        if len(self._waiting) >= _PUT_OFF:
            self.total()

    def absorb(self, other: "Spend") -> None:
        self.unpriced |= other.unpriced
        self._dollars += other._dollars
        self._waiting += other._waiting
        self._waiting_tokens += other._waiting_tokens

    def against(self, limit: float) -> float:
        """The total, which is exact whenever it could be over half of this limit, and may else be short."""
        could_matter = self._dollars + self._waiting_tokens * _DEAREST / 1e6 > limit / 2
        return self.total() if could_matter else self._dollars

    def total(self) -> float:
        """The cost of the calls that have a price. `unpriced` then names the models of the others."""
        for charge in self._waiting:
            if tiers := _listed(charge.model, charge.provider, charge.hour):
                self._dollars += _cost(charge, *_rates(tiers, charge.input))
            elif len(self.unpriced) < _UNPRICED_MODELS:
                self.unpriced |= {charge.model}
        self._waiting, self._waiting_tokens = [], 0
        return self._dollars

    def _own_price(self, model: str) -> Price | None:
        # A response names a dated release of the model that was asked for.
        fitting = [name for name in self.prices if model == name or model.startswith(f"{name}-20")]
        return self.prices[max(fitting, key=len)] if fitting else None


def _cost(charge: Charge, *rates: float | None) -> float:
    fresh, output, read, write = rates
    uncached = max(0, charge.input - charge.cache_read - charge.cache_write)
    return (
        uncached * (fresh or 0)
        + charge.output * (output or 0)
        + charge.cache_read * ((fresh or 0) if read is None else read)
        + charge.cache_write * ((fresh or 0) if write is None else write)
    ) / 1e6


@lru_cache(maxsize=1024)
def _listed(model: str, provider: str, hour: int) -> _Tiers | None:
    """The table's rates for a model at that hour. A look-up is slow, and arithmetic is not."""
    if not model or len(model) > 200:
        return None
    import genai_prices

    at = datetime.fromtimestamp(hour * 3600, UTC)
    # An OpenAI client names OpenAI as the provider whoever serves it, and gateways prefix the maker's name.
    for name, provider_id in ((model, provider or None), (model, None), (model.rpartition("/")[2], None)):
        with suppress(LookupError):
            price = genai_prices.calc_price(
                genai_prices.Usage(), name, provider_id=provider_id, genai_request_timestamp=at
            ).model_price
            rates = [getattr(price, rate) for rate in _RATES]
            starts = {tier.start for rate in rates for tier in getattr(rate, "tiers", ())}
            return [
                (start, [_tier(rate, start + 1) for rate in rates]) for start in sorted({-1, *starts})[::-1]
            ]
    return None


def _rates(tiers: _Tiers, input_tokens: int) -> list[float | None]:
    for start, rates in tiers[:-1]:
        if input_tokens > start:
            return rates
    return tiers[-1][1]


def _tier(rate: Any, input_tokens: int) -> float | None:
    """Past a tier's start, its rate applies to every token of the call."""
    if not hasattr(rate, "tiers"):
        return None if rate is None else float(rate)
    return float(next((tier.price for tier in reversed(rate.tiers) if input_tokens > tier.start), rate.base))
