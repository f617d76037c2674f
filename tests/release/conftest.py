from contextlib import closing

import pytest

from lab.images import ImageStore
from lab.registry import Registry
from tests.release.clone import Clone


@pytest.fixture
def registry(tmp_path):
    with closing(Registry(tmp_path / "registry")) as registry:
        yield registry


@pytest.fixture
def clone(tmp_path, registry):
    with closing(ImageStore(tmp_path / "store")) as store:
        yield Clone(tmp_path / "a clone: of it", registry, store)
