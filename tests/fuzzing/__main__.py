"""Fuzzes one reader, guided by coverage: python -m tests.fuzzing TARGET [libFuzzer's options]"""

import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["loopstop", "loopstop_detection", "loopstop_processor"]):
    from tests.fuzzing import targets

by_name = {target.__name__: target for target in (*targets.OF_BYTES, *targets.OF_CHOICES)}
if len(sys.argv) < 2 or sys.argv[1] not in by_name:
    sys.exit(f"{__doc__}\nThe targets are {', '.join(by_name)}.")
target = by_name[sys.argv[1]]
with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(targets.OF_BYTES.get(target) or [random.randbytes(20) for _ in range(50)]):
        Path(corpus, str(number)).write_bytes(seed)
    longest = 8192 if target in targets.OF_BYTES else 64
    inputs = [] if any(Path(one).exists() for one in sys.argv[2:]) else [corpus]
    atheris.Setup([sys.argv[0], *inputs, f"-max_len={longest}", "-timeout=10", *sys.argv[2:]], target)
    atheris.Fuzz()
