import pytest

from tests.end_to_end.fleet import Fleet


@pytest.fixture
def fleet_on(scripted, spawn):
    fleets = []

    def start(server):
        fleets.append(Fleet(server, scripted, spawn))
        return fleets[-1]

    yield start
    for event in (event for one in fleets for event in list(one.go.values())):
        event.set()


@pytest.fixture
def fleet(fleet_on, server):
    return fleet_on(server)


@pytest.fixture
def fleet_under(fleet_on, own_server, tmp_path):
    """A fleet whose own server has this policy."""

    def start(policy, **options):
        (tmp_path / "policy.toml").write_text(policy)
        return fleet_on(own_server("--policy", tmp_path / "policy.toml", **options))

    return start
