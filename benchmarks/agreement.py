"""Do `loopstop analyze` and a server give the same verdicts on the same trace files?

    python benchmarks/agreement.py FILE...

Each file is OTLP protobuf, or a JSON array of OTLP requests. They are posted to a fresh server, and three
things are compared with `analyze` for every session: the verdict that the server reached while the spans
streamed in, the verdict of its stored report, and that report's counts and findings.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from loopstop._internal.client import Client
from loopstop_cli.demo import fleet
from loopstop_detection.ordering import GAP_WAIT
from loopstop_detection.report import Report, verdict

_REPLAYED = {"llm_calls", "tool_calls", "handoffs", "input_tokens", "output_tokens", "findings", "spans"}


def requests_in(path: Path) -> Iterator[tuple[bytes, str]]:
    if path.suffix == ".json":
        for request in json.loads(path.read_bytes()):
            yield json.dumps(request).encode(), "application/json"
    else:
        yield path.read_bytes(), "application/x-protobuf"


def main(files: list[str]) -> int:
    command = [sys.executable, "-m", "loopstop_cli", "analyze", "--format", "jsonl", *files]
    reports = [Report.model_validate_json(line) for line in subprocess.check_output(command).splitlines()]
    differences: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder, fleet.server(Path(folder)) as url:
        client = Client(url, token=None)
        started = time.monotonic()
        for file in files:
            for body, media_type in requests_in(Path(file)):
                client.request("POST", "/v1/traces", data=body, headers={"Content-Type": media_type})
        print(
            f"{sum(report.spans for report in reports):,} spans stored in {time.monotonic() - started:.1f} s"
        )
        time.sleep(GAP_WAIT + 1)
        for expected in reports:
            path = f"/api/v1/sessions/{quote(expected.session_id, safe='')}"
            stored = Report.model_validate(client.request("GET", path).json())
            for what, same in {
                "live verdict": verdict(stored.live_findings) == expected.verdict,
                "stored verdict": stored.verdict == expected.verdict,
                "counts or findings": stored.model_dump(include=_REPLAYED)
                == expected.model_dump(include=_REPLAYED),
            }.items():
                if not same:
                    differences[what] += 1
                    print(f"{expected.session_id}: {what} differs")
    print(f"{len(reports):,} sessions, {dict(Counter(report.verdict for report in reports))}")
    print(f"differences: {dict(differences) or 'none'}")
    return bool(differences)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if len(sys.argv) > 1 else __doc__)
