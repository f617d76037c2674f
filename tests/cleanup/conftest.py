import pytest

from tests.cleanup.harness import Scene


@pytest.fixture
def scene(plane, cluster, tmp_path):
    scene = Scene(plane, cluster, tmp_path)
    yield scene
    scene.close()
