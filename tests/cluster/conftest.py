from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from tests.cluster.machines import Cluster, Nats
from tests.end_to_end.conftest import fleet_on  # noqa: F401


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.cluster)
            item.add_marker(pytest.mark.timeout(400))


@pytest.fixture(scope="session")
def _shared_cluster(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("cluster"))) as running:
        yield running


@pytest.fixture
def cluster(_shared_cluster):
    """Two nodes that other tests use too, so kill nothing. Orders left standing are released."""
    yield _shared_cluster
    node = _shared_cluster.nodes[0]
    for order in node.get("/orders"):
        node.release(order["id"])


@pytest.fixture
def own_cluster(tmp_path_factory):
    """Starts a cluster for this test alone."""
    with ExitStack() as stack:
        yield lambda **how: stack.enter_context(closing(Cluster(tmp_path_factory.mktemp("cluster"), **how)))


@pytest.fixture
def nats(tmp_path):
    """Three NATS nodes and nothing else, for this test alone."""
    with closing(Nats(tmp_path)) as running:
        yield running
