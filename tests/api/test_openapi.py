import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "ignored_auth",
)
PROTOBUF_AS_BYTES = """
import schemathesis
schemathesis.serializer.alias("application/x-protobuf", "application/octet-stream")
"""


def test_every_operation_says_what_it_does_who_may_use_it_and_what_it_answers(server):
    paths = server.call("GET", "/openapi.json").json()["paths"]
    operations = {(method, path): one for path in paths for method, one in paths[path].items()}
    assert [key for key, one in operations.items() if not one.get("description") or not one.get("tags")] == []
    assert len({one["operationId"] for one in operations.values()}) == len(operations)
    assert {path for (_, path), one in operations.items() if "security" not in one} == {"/healthz", "/readyz"}
    assert operations["post", "/api/v1/kills"]["x-roles"] == ["operator"]
    answers = [(key, answer) for key, one in operations.items() for answer in one["responses"].values()]
    shapeless = [
        key
        for key, answer in answers
        for kind in answer.get("content", {}).values()
        if not kind.get("schema")
    ]
    assert shapeless == []


def test_a_body_that_is_too_large_for_the_api_is_refused(server):
    response = server.call("POST", "/api/v1/presence", json={"process": "p" * (9 << 20)})
    assert (response.status_code, "8 MiB" in response.json()["detail"]) == (413, True)


@pytest.mark.fuzz
@pytest.mark.timeout(1200)
def test_no_request_made_from_the_document_gets_a_500_or_an_answer_that_it_does_not_list(
    own_server, tmp_path
):
    server = own_server(env={"LOOPSTOP_TOKEN": "s3cret"})
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"),
        *("--header", "Authorization: Bearer s3cret", "--checks", ",".join(CHECKS)),
        # That stream never ends.
        *("--exclude-path", "/api/v1/push"),
        *("--max-examples", "40", "--generation-deterministic", "--suppress-health-check", "all"),
    ]
    (tmp_path / "hooks.py").write_text(PROTOBUF_AS_BYTES)
    environment = os.environ | {"SCHEMATHESIS_HOOKS": "hooks"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    server.http.headers["Authorization"] = "Bearer s3cret"
    assert {entry["action"] for entry in server.get("/audit", limit=10_000)} >= {"kill", "pause", "policy"}
