from contextlib import closing

import pytest

from common.contract import names
from common.kube.resources import NODES
from tests.agent.pv_history import PvHistory
from tests.agent.rig import Rig


@pytest.fixture
def make_rig(plane, cluster, disks, tmp_path):
    rigs = []

    def make(node, storage_class=None):
        rigs.append(rig := Rig(plane, cluster, disks, tmp_path / node[:20], node, storage_class))
        rig.node_uid = cluster.add_node(node, {names.HOSTNAME: f"{node[:50]}.host"})["metadata"]["uid"]
        return rig

    yield make
    for rig in rigs:
        rig.host.close()
        cluster.delete(NODES, rig.node)
    for rig in rigs:
        assert not any("Traceback" in agent.log() for agent in rig.host.agents)


@pytest.fixture
def rig(make_rig, cluster, unique):
    cluster.add_class(unique)
    return make_rig(unique)


@pytest.fixture
def history(plane):
    with closing(PvHistory(plane.api)) as history:
        yield history
