"""Every test process confines itself first, and then gets a control plane of its own."""

import os
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from lab.cluster import Cluster
from lab.confine import confine
from lab.control_plane import ControlPlane
from lab.disks import Disks
from lab.proxy import Proxy

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_configure(config):
    if os.geteuid():
        raise pytest.UsageError("the tests attach loop devices, so run them as root")
    confine()
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A failure shows the end of each log in the test's folder."""
    report = yield
    if report.failed and (folder := getattr(item, "funcargs", {}).get("tmp_path")):
        for log in sorted([*folder.glob("*.log"), *folder.glob("*/*.log")]):
            report.sections.append((log.name, log.read_text(errors="replace")[-4000:]))
    return report


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("plane"))
    yield plane
    plane.close()


@pytest.fixture
def unique():
    """A name that no other test uses."""
    return f"t{uuid.uuid4().hex[:8]}"


@pytest.fixture
def cluster(plane, unique):
    return Cluster(plane.api, unique)


@pytest.fixture
def proxy(plane):
    proxy = Proxy(plane)
    yield proxy
    proxy.close()


@pytest.fixture
def disks(tmp_path):
    disks = Disks(tmp_path / "images")
    yield disks
    disks.close()
