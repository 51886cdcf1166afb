"""Can any input make a pattern match slow?

    python benchmarks/patterns.py [--size 100000] [--all]

Finds every regular expression in the six packages: those that a module holds, those written into a call of
`re`, and the sanitiser's. Each is attacked with texts made from its own grammar: a near match, a stretch of
which is repeated, and then a character that spoils it. The slowest are timed at a tenth of the size and at
the size, as the code uses the pattern: searching, or only at the start. Linear growth is 10.
Exits with 1 if any grows by more than 30.
"""

import argparse
import ast
import importlib
import inspect
import random
import re
import string
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from loopstop_detection import sanitiser
from loopstop_detection.phrases import GO_ROUND_AGAIN

# Python has no public way to take a pattern apart.
_parser, _compiler = importlib.import_module("re._parser"), importlib.import_module("re._compiler")

_PACKAGES = ("", "_api", "_cli", "_dashboards", "_detection", "_processor")
_ANCHORED = {"match", "fullmatch"}
_CHARACTERS = string.printable + "\0\x80é中"
_ATTACKS = 400
_PROBE = 1500
_MOST_GROWTH = 30
# Below this, growth is the clock's noise.
_LEAST_SECONDS = 0.002


@dataclass
class Found:
    where: str
    pattern: re.Pattern[Any]
    is_anchored: bool = False

    def seconds(self, text: str) -> float:
        given = text if isinstance(self.pattern.pattern, str) else text.encode("latin-1", "replace")
        started = time.thread_time()
        if self.is_anchored:
            self.pattern.fullmatch(given)
        else:
            self.pattern.findall(given)
        return time.thread_time() - started


@dataclass(frozen=True)
class Attack:
    head: str
    stretch: str
    tail: str

    def text(self, size: int) -> str:
        return self.head + self.stretch * (size // len(self.stretch)) + self.tail


def modules() -> Iterator[ModuleType]:
    for suffix in _PACKAGES:
        root = Path(importlib.import_module(f"loopstop{suffix}").__path__[0])
        for file in sorted(root.rglob("*.py")):
            if re.search(r"\bre\.\w+\(", file.read_text(encoding="utf-8")):
                parts = file.relative_to(root.parent).with_suffix("").parts
                yield importlib.import_module(".".join(parts).removesuffix(".__init__"))


def patterns_of(module: ModuleType) -> Iterator[Found]:
    source = inspect.getsource(module)
    for name, value in vars(module).items():
        for one in value if isinstance(value, tuple | list) else [value]:
            if isinstance(one, re.Pattern):
                uses = set(re.findall(rf"\b{name}\.(\w+)", source))
                yield Found(f"{module.__name__}.{name}", one, bool(uses) and uses <= _ANCHORED)
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(ast.Attribute(ast.Name("re"), use), [ast.Constant(written), *_]):
                if use not in ("compile", "escape"):
                    yield Found(f"{module.__name__}:{node.lineno}", re.compile(written), use in _ANCHORED)


def near_match(items: list[Any], chance: random.Random) -> str:
    """Text that follows a parsed pattern, heedless of its anchors and of what it looks around for."""
    text = ""
    for item in items:
        kind, value = str(item[0]), item[1]
        if kind == "LITERAL":
            text += chr(value)
        elif kind in ("IN", "ANY", "NOT_LITERAL"):
            alone = _compiler.compile(_parser.SubPattern(_parser.State(), [item]))
            fitting = alone.findall(_CHARACTERS) or ["a"]
            # Marks are fewer than letters, and more often what two parts of a pattern both take.
            marks = [one for one in fitting if not one.isalnum()]
            text += chance.choice(marks if marks and chance.random() < 0.4 else fitting)
        elif kind == "BRANCH":
            text += near_match(chance.choice(value[1]), chance)
        elif kind.endswith("_REPEAT"):
            least, most, inner = value
            text += "".join(near_match(inner, chance) for _ in range(min(most, least + chance.randrange(3))))
        elif kind in ("SUBPATTERN", "ATOMIC_GROUP"):
            text += near_match(value[3] if kind == "SUBPATTERN" else value, chance)
    return text


def attacks(pattern: re.Pattern[Any]) -> list[Attack]:
    chance, parsed = random.Random(1), _parser.parse(pattern.pattern, pattern.flags)
    made = [Attack("", stretch, "\0") for stretch in ("a", "A", "1", " ", "\\", '"', "-", '\\"', "\n")]
    while len(made) < _ATTACKS:
        text = near_match(parsed, chance) or "a"
        for _ in range(6):
            start = chance.choice([0, chance.randrange(len(text))])
            end = chance.choice([start + 1, chance.randint(start + 1, len(text))])
            stretch = text[start:end] + chance.choice(["", "", " ", "-"])
            made.append(Attack(text[:start], stretch, chance.choice(["", "\0", "\n"])))
    return list(dict.fromkeys(made))


def worst(found: Found, size: int) -> tuple[float, float, Attack]:
    """The slowest attack's seconds at this size, and their growth from a tenth of it."""
    slowest = sorted(attacks(found.pattern), key=lambda attack: found.seconds(attack.text(_PROBE)))[-4:]

    def best_of_three(attack: Attack, size: int) -> float:
        first = found.seconds(text := attack.text(size))
        return first if first > 0.2 else min(first, found.seconds(text), found.seconds(text))

    seconds, attack = max(((best_of_three(one, size), one) for one in slowest), key=lambda pair: pair[0])
    return seconds, seconds / max(best_of_three(attack, size // 10), 1e-7), attack


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=100_000, help="characters in the longer text")
    parser.add_argument("--all", action="store_true", help="list every pattern, and not only the slowest")
    options = parser.parse_args()
    every = [found for module in modules() for found in patterns_of(module)]
    every += [Found(f"sanitiser: {phrase}", sanitiser._pattern(phrase)) for phrase in GO_ROUND_AGAIN]
    rows = sorted(((*worst(found, options.size), found) for found in every), key=lambda row: -row[0])
    slow = [row for row in rows if row[1] > _MOST_GROWTH and row[0] > _LEAST_SECONDS]
    print(f"{'pattern':64}{'ms':>9}{'growth':>8}  slowest text")
    for row in rows:
        seconds, growth, attack, found = row
        if options.all or row in slow or row in rows[:8]:
            shown = f"{attack.head[:16]!r} + {attack.stretch[:16]!r} * n"
            print(f"{found.where[-63:]:64}{seconds * 1e3:9.1f}{growth:8.0f}  {shown}")
    print(f"{len(rows)} patterns on {options.size:,} characters: {len(slow)} grow faster than their text")
    return bool(slow)


if __name__ == "__main__":
    sys.exit(main())
