"""Keeping the embedded engine within its share of the process."""

import os
from pathlib import Path

OPTIONS = {"config-file": str(Path(__file__).with_name("embedded.xml"))}

QUERY_BYTES = 384 << 20
_SPILL_BYTES = 96 << 20
# Queries take turns on one client, so this bounds them all. Inserts are bounded by the pipeline.
QUERY_SETTINGS = {
    "max_memory_usage": QUERY_BYTES,
    "max_threads": min(4, os.cpu_count() or 1),
    **{
        f"max_bytes_before_external_{step}": _SPILL_BYTES
        for step in ("group_by", "sort", "distinct", "join", "set")
    },
}
