"""Where the server's policy lives, with each earlier version. The latest change wins, whoever made it."""

import logging
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from loopstop_detection.policy import PRESETS, Policy, PolicyError, parse_policy
from loopstop_detection.text import printable
from loopstop_processor import audit
from loopstop_processor.control_file import ControlFile
from loopstop_processor.journal import Journal, Sequel
from loopstop_processor.policy_texts import differences

logger = logging.getLogger("loopstop.policy")

Source = Literal["preset", "file", "push", "restore"]


class PolicyVersion(BaseModel):
    version: int
    at: AwareDatetime
    source: Source = Field(description="`preset` and `file` are what `--policy` gave.")
    author: str
    reason: str
    hash: str = Field(description="As in the findings that were made under it.")
    changes: str = Field(description="How it differs from the version before.")
    text: str = Field(description="TOML, as it was written.")


class Refusal(BaseModel):
    at: AwareDatetime
    file: str
    cause: str


@dataclass(frozen=True)
class Given:
    """What `--policy` gave: a preset's name or a file's path, and the text."""

    name: str
    text: str
    # Tells a file that was written over from one that was replaced.
    inode: str = ""


@dataclass(frozen=True)
class Revised:
    text: str
    source: Source
    author: str
    reason: str
    given: Given | None = None
    at: datetime = field(default_factory=lambda: datetime.now(UTC))


class PolicyBook:
    """Safe to share between threads. A change is on disk before anyone is told of it."""

    def __init__(self, file: ControlFile, journal: Journal | None = None) -> None:
        self.policy = PRESETS["default"]
        # None until the first is given, and where the last was written by a newer Loopstop.
        self.current: PolicyVersion | None = None
        self.given: Given | None = None
        # Set for as long as the file cannot be used.
        self.refused: Refusal | None = None
        self._file, self._journal = file, journal or Journal(file)
        self._journal.handle(Revised, self._on_revised)
        self._listeners: list[Callable[[PolicyVersion | Refusal], None]] = []
        for latest in self.versions(1):
            try:
                self.policy = parse_policy(latest.text.encode())
            except PolicyError as error:
                logger.warning("Version %d of the policy cannot be used any more: %s.", latest.version, error)
                return
            self.current = latest.model_copy(update={"hash": self.policy.hash})
        with file.held() as db:
            for row in db.execute("SELECT * FROM given_policy"):
                self.given = Given(**row)

    def __str__(self) -> str:
        assert self.current
        assert self.given
        name = self.given.name
        if self.current.source in ("push", "restore"):
            name = f"version {self.current.version} by {self.current.author}, in place of {name}"
        elif self.refused:
            name += " as it was before an edit that is refused"
        return printable(f"{name} ({self.policy.mode})")

    def listen(self, listener: Callable[[PolicyVersion | Refusal], None]) -> None:
        """Hear of each change and refusal, in order, on the thread that applies it. It must not wait."""
        self._listeners.append(listener)

    def versions(self, limit: int, before: int | None = None) -> list[PolicyVersion]:
        """The newest first."""
        query = "SELECT * FROM policies WHERE version < ? ORDER BY version DESC LIMIT ?"
        with self._file.held() as db:
            rows = db.execute(query, (before or 2**63 - 1, limit)).fetchall()
        return [PolicyVersion.model_validate(dict(row)) for row in rows]

    def change(self, text: str, source: Source, author: str, reason: str) -> PolicyVersion:
        """Raises PolicyError. The text that is in force already changes nothing, so a retry is safe."""
        parse_policy(text.encode())
        self._journal.commit(Revised(text, source, author, reason))
        assert self.current
        return self.current

    def give(self, given: Given, reason: str) -> None:
        """Raises PolicyError. Only if `--policy` says something new does it replace a pushed policy."""
        policy = parse_policy(given.text.encode())
        if self.given and _means(self.given.text, policy):
            with self._file.held() as db, db:
                _keep(db, given)
        else:
            source: Source = "preset" if given.name in PRESETS else "file"
            self._journal.commit(Revised(given.text, source, f"{source}:{given.name}", reason, given))
        self.given, self.refused = given, None

    def refuse(self, file: str, cause: str) -> None:
        refusal = Refusal(at=datetime.now(UTC), file=file, cause=printable(cause, 1000))
        note = audit.Note("refuse", f"file:{file}", refusal.cause, detail="an edit of the policy")
        self._journal.commit(note)
        self.refused = refusal
        logger.error("The policy stays as it was. %s is refused: %s.", printable(file), refusal.cause)
        for listener in self._listeners:
            listener(refusal)

    def _on_revised(self, db: sqlite3.Connection, new: Revised) -> Sequel:
        policy = parse_policy(new.text.encode())
        if new.given and self._journal.is_own():
            _keep(db, new.given)
        if self._is_in_place(db, new, policy):
            return None
        changes = differences(self.policy, policy)
        row = (new.at.isoformat(), new.source, new.author, new.reason, policy.hash, changes, new.text)
        number = db.execute("INSERT INTO policies VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
        # The policy that a server first starts with is no change.
        if number != 1:
            detail = f"version {number}: {changes}"
            audit.write(db, "policy", new.author, new.reason, detail=detail, at=new.at)
        written = db.execute("SELECT * FROM policies WHERE version = ?", (number,)).fetchone()
        return lambda: self._take_up(policy, PolicyVersion.model_validate(dict(written)))

    def _is_in_place(self, db: sqlite3.Connection, new: Revised, policy: Policy) -> bool:
        """What one node was given, the others are given too. That is one change, however late they start."""
        if self.current is None:
            return False
        if new.given is None:
            return self.current.text == new.text
        query = "SELECT text FROM policies WHERE source IN ('preset', 'file') ORDER BY version DESC LIMIT 1"
        return any(_means(text, policy) for (text,) in db.execute(query))

    def _take_up(self, policy: Policy, version: PolicyVersion) -> None:
        self.policy, self.current = policy, version
        if version.version > 1:
            by = printable(version.author, 200)
            logger.info("The policy is now version %d, by %s: %s.", version.version, by, version.changes)
            for listener in self._listeners:
                listener(version)


def _keep(db: sqlite3.Connection, given: Given) -> None:
    db.execute("DELETE FROM given_policy")
    db.execute("INSERT INTO given_policy VALUES (?, ?, ?)", (given.name, given.text, given.inode))


def _means(text: str, policy: Policy) -> bool:
    """Read afresh, since an upgrade can change a policy's hash."""
    try:
        return parse_policy(text.encode()).hash == policy.hash
    except PolicyError:
        return False
