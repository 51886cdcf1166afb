"""The store's schema: numbered migrations, and the refusal of a store that has had more of them."""

import re
from importlib import resources
from pathlib import Path

from clickhouse_connect.driver.client import Client

_FILES = sorted(resources.files(__package__).joinpath("migrations").iterdir(), key=lambda file: file.name)
LATEST = len(_FILES)


def check(version: int) -> None:
    if version > LATEST:
        raise ValueError(f"a newer Loopstop wrote it (schema {version}); upgrade to open it")


def claim(folder: Path) -> None:
    """Check and note the version beside the embedded engine's files. Merely starting it may change them."""
    note = folder / "schema"
    noted = note.read_bytes().strip() if note.exists() else b""
    check(version := int(noted) if noted.isdigit() else 0)
    if version < LATEST:
        folder.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{LATEST}\n", encoding="ascii")


def version_of(client: Client) -> int:
    if not client.command("EXISTS TABLE migrations"):
        return 0
    return int(client.query("SELECT max(number) FROM migrations").result_rows[0][0])


def is_replicated(client: Client) -> bool:
    return bool(
        client.command("SELECT engine FROM system.databases WHERE name = currentDatabase()") == "Replicated"
    )


def for_replicas(statement: str) -> str:
    """A Replicated database copies the tables' definitions. Only these engines copy their rows."""
    return re.sub(r"\bENGINE = (?=\w*MergeTree\b)", "ENGINE = Replicated", statement)


def migrate(client: Client, to: int = LATEST) -> None:
    check(applied := version_of(client))
    has_replicas = applied < to and is_replicated(client)

    def run(statement: str) -> None:
        client.command(for_replicas(statement) if has_replicas else statement)

    if not applied:
        run(
            "CREATE TABLE IF NOT EXISTS migrations (number UInt32, applied_at DateTime DEFAULT now()) "
            "ENGINE = MergeTree ORDER BY number"
        )
    # ClickHouse has no transactions, so every statement must be safe to run again: after a crash, and by
    # another node that started at the same time and is by now several migrations behind.
    for number, file in enumerate(_FILES[applied:to], start=applied + 1):
        script = re.sub(r"(?m)^--.*\n", "", file.read_text(encoding="utf-8"))
        for statement in filter(str.strip, script.split(";\n")):
            run(statement)
        client.insert("migrations", [[number]], column_names=["number"])
