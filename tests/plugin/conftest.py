"""The plugin's tests have a control plane of their own, which also runs StatefulSets."""

import pytest

from lab.control_plane import STORAGE_CONTROLLERS, ControlPlane
from tests.plugin.sandbox import Sandbox


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    controllers = [*STORAGE_CONTROLLERS, "statefulset", "garbagecollector", "disruption"]
    plane = ControlPlane(tmp_path_factory.mktemp("plugin-plane"), controllers, scheduler=True)
    yield plane
    plane.close()


@pytest.fixture
def sandbox(plane, cluster, tmp_path):
    sandbox = Sandbox(plane, cluster, tmp_path)
    yield sandbox
    sandbox.close()
