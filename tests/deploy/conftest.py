import pytest

from tests.deploy.chart import Release


@pytest.fixture
def release(plane, cluster):
    release = Release(plane, cluster.namespace)
    yield release
    release.helm("uninstall", release.name, "--ignore-not-found")
