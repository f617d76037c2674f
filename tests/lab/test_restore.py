"""The lab's control plane can be taken back in time."""

from contextlib import closing

import pytest

from common.kube.resources import NODES
from lab.cluster import Cluster
from lab.control_plane import ControlPlane

pytestmark = pytest.mark.slow


def test_a_restore_brings_back_the_past_with_lower_or_higher_versions(tmp_path):
    with closing(ControlPlane(tmp_path)) as plane:
        cluster = Cluster(plane.api)

        def add(name):
            for count in range(100):
                node = cluster.add_node(f"{name}-{count}")
            return int(node["metadata"]["resourceVersion"])

        def version_now():
            return int(cluster.add_node("probe")["metadata"]["resourceVersion"])

        before = cluster.add_node("before")
        backup = plane.backup()
        for bump in (False, True):
            reached = add("after")
            plane.restore(backup, bump_revision=bump)
            assert [node["metadata"] for node in plane.api.items(NODES)] == [before["metadata"]]
            assert (version_now() > reached) == bump
