"""The tests run on the versions that the manual names."""

import json
import re

import pytest

from lab.binaries import ASKED_FOR
from lab.debian import RELEASE


@pytest.mark.oldest_kubernetes
def test_the_control_plane_has_the_version_that_was_asked_for(plane):
    version = json.loads(plane.api.transport.send("GET", "/version", {}, {}, None, 5).read())["gitVersion"]
    assert version.startswith(f"v{ASKED_FOR or 1}.")


@pytest.mark.parametrize("dockerfile", ["Dockerfile.agent", "Dockerfile.cleanup"])
def test_the_images_have_the_debian_release_whose_tools_are_tested(pytestconfig, dockerfile):
    text = (pytestconfig.rootpath / dockerfile).read_text()
    assert re.findall(r"^ARG BASE_IMAGE=.*-(\w+)$", text, re.MULTILINE) == [RELEASE]
