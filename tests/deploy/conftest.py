from contextlib import closing

import pytest

from tests.deploy.chart import Release
from tests.deploy.kubelet import Kubelet


@pytest.fixture
def release(plane, cluster):
    release = Release(plane, cluster.namespace)
    yield release
    release.helm("uninstall", release.name, "--ignore-not-found")


@pytest.fixture
def kubelet(release, disks, tmp_path):
    with closing(Kubelet(release, tmp_path)) as kubelet:
        yield kubelet
