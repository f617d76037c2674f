"""The plugin's tests have a control plane of their own, which also runs StatefulSets."""

import pytest

from lab.control_plane import STORAGE_CONTROLLERS, ControlPlane
from tests.plugin.site import Site


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    controllers = [*STORAGE_CONTROLLERS, "statefulset", "garbagecollector", "disruption"]
    plane = ControlPlane(tmp_path_factory.mktemp("plugin-plane"), controllers, scheduler=True)
    yield plane
    plane.close()


@pytest.fixture
def site(plane, cluster, tmp_path):
    site = Site(plane, cluster, tmp_path)
    yield site
    site.close()
