"""Installs Loopstop as a user would, outside the checkout. Run with `make test-install`."""

import subprocess
import sys
import zipfile

import pytest

from tests.processes import PACKAGES, ROOT, complaint
from tests.traces import Agent, protobuf

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]


def installed(requirement, folder):
    """Returns a function that runs the `loopstop` of a fresh environment."""
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    pip = [folder / "env/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([*pip, requirement], check=True, cwd=folder)
    command = folder / "env/bin/loopstop"
    return lambda *arguments: subprocess.run(
        [command, *arguments], cwd=folder, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_has_each_file_of_each_package(wheel):
    tracked = subprocess.run(["git", "ls-files", *PACKAGES], cwd=ROOT, capture_output=True, text=True).stdout
    wanted = {line.partition("/")[2] for line in tracked.splitlines()}
    assert {"loopstop_dashboards/templates/fleet.html", "loopstop_dashboards/static/live.js"} <= wanted
    with zipfile.ZipFile(wheel) as archive:
        assert wanted - set(archive.namelist()) == set()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_with_the_server_runs_the_demo(wheel, tmp_path, source):
    requirement = (
        f"{wheel}[server]" if source == "wheel" else f"loopstop[server] @ git+file://localhost{ROOT}"
    )
    done = installed(requirement, tmp_path)("demo", "--once")
    assert (done.returncode, done.stderr) == (0, "")
    assert "confirmed by planner and reviewer" in done.stdout


def test_the_plain_install_is_light_analyzes_files_and_names_the_extra_that_it_lacks(wheel, tmp_path):
    loopstop = installed(str(wheel), tmp_path)
    packages = {path.name for path in tmp_path.glob("env/lib/*/site-packages/*")}
    assert not packages & {"chdb", "clickhouse_connect", "fastapi", "grpc", "pandas"}
    (tmp_path / "trace").write_bytes(protobuf(Agent().loop(5).spans))
    assert loopstop("analyze", "trace").stdout.startswith("Session s1 (test): kill")
    page = loopstop("analyze", "trace", "--format", "html").stdout
    assert ("search_web ran 4 more times" in page, ".timeline" in page) == (True, True)
    assert "needs the [server] extra" in complaint(loopstop("serve"))
