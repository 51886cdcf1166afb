"""What each account has spent over the last hour and day. Times are seconds since the epoch."""

from array import array
from bisect import bisect_left
from itertools import islice
from typing import Literal

from loopstop_detection.recent import Recent
from loopstop_processor.control_file import ControlFile

Unit = Literal["tokens", "dollars"]
Period = Literal["hour", "day"]

SECONDS: dict[Period, int] = {"hour": 3600, "day": 86_400}
MAX_ACCOUNTS = 50_000
_SLICES = 60
# An order waits for the file while these are written.
_ROWS_AT_ONCE = 200
_COLUMNS: dict[Unit, int] = {"tokens": 1, "dollars": 2}


def slice_of(at: float, period: Period) -> float:
    """When the slice that holds this time starts."""
    return at - at % (SECONDS[period] // _SLICES)


class Window:
    """A slice's start, tokens and dollars, and so on from the oldest. Each leaves whole, with its start."""

    __slots__ = ("cells", "seconds")

    def __init__(self, period: Period, saved: bytes = b"") -> None:
        self.seconds = SECONDS[period]
        self.cells = array("d", saved)

    def add(self, at: float, tokens: float, dollars: float, now: float) -> bool:
        """Returns False if that is too long ago to count."""
        self._expire(now)
        start = at - at % (self.seconds // _SLICES)
        if start + self.seconds <= now:
            return False
        place = 3 * bisect_left(self.cells[::3], start)
        if place == len(self.cells) or self.cells[place] != start:
            self.cells[place:place] = array("d", (start, 0, 0))
        self.cells[place + 1] += tokens
        self.cells[place + 2] += dollars
        return True

    def over_until(self, unit: Unit, limit: float, now: float) -> float | None:
        """When the total will be back within the limit, or None if it is within it now."""
        self._expire(now)
        total = 0.0
        for place in range(len(self.cells) - 3, -1, -3):
            total += self.cells[place + _COLUMNS[unit]]
            if total > limit:
                return self.cells[place] + self.seconds
        return None

    def _expire(self, now: float) -> None:
        while self.cells and self.cells[0] + self.seconds <= now:
            del self.cells[:3]


class SpendLedger:
    """For one thread. What `save` has written is there after a restart."""

    def __init__(self, file: ControlFile, now: float) -> None:
        self._file = file
        self._accounts: Recent[str, dict[Period, Window]] = Recent(MAX_ACCOUNTS)
        self._unsaved: Recent[str, None] = Recent(MAX_ACCOUNTS)
        with file.held() as db:
            for row in db.execute("SELECT * FROM spend WHERE at > ? ORDER BY at", (now - SECONDS["day"],)):
                self._accounts[row["account"]] = {period: Window(period, row[period]) for period in SECONDS}

    def windows(self, account: str) -> dict[Period, Window]:
        """To read. Asking keeps the account from being forgotten."""
        found = self._accounts.get(account) or {period: Window(period) for period in SECONDS}
        self._accounts[account] = found
        return found

    def add(self, account: str, at: float, tokens: float, dollars: float, now: float) -> list[Period]:
        """Returns the periods that it counts in."""
        if at + SECONDS["day"] <= now:
            return []
        self._unsaved[account] = None
        # A clock that runs ahead must not hold a budget for longer than its period.
        at, windows = min(at, now), self.windows(account)
        return [period for period, window in windows.items() if window.add(at, tokens, dollars, now)]

    def clear(self, account: str, period: Period) -> None:
        self.windows(account)[period] = Window(period)
        self._unsaved[account] = None

    def save(self, now: float) -> None:
        """Raises Unavailable, and then keeps the rest for the next time."""
        while names := list(islice(self._unsaved, _ROWS_AT_ONCE)):
            rows = [
                (name, now, windows["hour"].cells.tobytes(), windows["day"].cells.tobytes())
                for name in names
                if (windows := self._accounts.get(name))
            ]
            with self._file.held() as db, db:
                db.executemany("INSERT OR REPLACE INTO spend VALUES (?, ?, ?, ?)", rows)
                db.execute(
                    "DELETE FROM spend WHERE rowid IN (SELECT rowid FROM spend WHERE at <= ? LIMIT ?)",
                    (now - SECONDS["day"], 2 * _ROWS_AT_ONCE),
                )
            for name in names:
                del self._unsaved[name]
