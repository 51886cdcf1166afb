import gc
import os
import tempfile
from importlib.util import find_spec

import pytest

pytest.register_assert_rewrite("tests.frameworks.contract")

# Frameworks read these as they are imported.
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
if find_spec("crewai"):
    # It writes keys, settings and databases under the home folder.
    _HOME = tempfile.TemporaryDirectory()
    os.environ |= dict.fromkeys(("HOME", "CREWAI_STORAGE_DIR", "XDG_DATA_HOME"), _HOME.name)


@pytest.fixture(autouse=True)
def _started_afresh(recorded):
    pass


@pytest.fixture
def caplog(caplog):
    """A client that an earlier test left open logs an error if it is collected on this test's event loop."""
    gc.collect()
    return caplog
