from contextlib import closing

import pytest

from lab.control_plane import STORAGE_CONTROLLERS, ControlPlane
from tests.upgrade.old_release import COMMITS, OldRelease
from tests.upgrade.server import Server


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    """This one also runs StatefulSets, and collects the Jobs that are deleted."""
    controllers = [*STORAGE_CONTROLLERS, "statefulset", "garbagecollector"]
    with closing(ControlPlane(tmp_path_factory.mktemp("upgrade-plane"), controllers, scheduler=True)) as plane:
        yield plane


@pytest.fixture(scope="session", params=COMMITS)
def old_release(request, tmp_path_factory):
    return OldRelease(request.param, tmp_path_factory.mktemp("old-release"))


@pytest.fixture
def server(plane, cluster, disks, old_release, tmp_path):
    with closing(Server(plane, cluster, disks, old_release, tmp_path / "server")) as server:
        yield server
    assert not any("Traceback" in agent.log() for agent in server.host.agents)
