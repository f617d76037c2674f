"""The real agent does all of its work under nodeRestriction, with tokens that are bound to pods."""

from contextlib import closing

import pytest

from common.contract import names
from common.contract.drive import DRIVES
from common.kube.resources import JOBS, NODES, VOLUMES
from lab.wait import until
from tests.deploy.chart import TAINT
from tests.deploy.kubelet import Kubelet
from tests.deploy.manifests import term, upstream_name, upstream_volume

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "restriction",
    [{}, {"enabled": True}, {"enabled": True, "lookUpHostnames": False}],
    ids=["default", "strict", "hostname-is-name"],
)
@pytest.mark.oldest_kubernetes
def test_nothing_that_the_agent_does_is_refused(plane, cluster, release, disks, unique, tmp_path, restriction):
    api, plain = plane.api, restriction.get("lookUpHostnames") is False
    node, hostname = (unique, unique) if plain else (".".join([unique, *["n" * 36] * 6, "n" * 21]), f"{unique}.host")
    other_taint = {"key": "other", "effect": "NoSchedule"}
    cluster.install_drives_crd()
    cluster.add_node(node, {names.HOSTNAME: hostname}, {"taints": [TAINT, other_taint]})
    with closing(Kubelet(release, tmp_path, node)) as kubelet:
        own, shared = kubelet.host.discovery_folder("own"), kubelet.host.discovery_folder("shared")
        mount, adopted = (disks.mount(disks.filesystem(), own / name) for name in ("mount", "adopted"))
        for link in (device := own / "device", shared_device := shared / "device"):
            link.symlink_to(disks.device())
        selector = [term("rack", 7, "a", operator="in"), {"matchExpressions": [{"key": "san", "operator": "Exists"}]}]
        classes = [
            {"name": unique, "hostDir": f"{own}/", "storageClass": True},
            {"name": f"{unique}-shared", "hostDir": str(shared), "storageClass": True, "selector": selector},
        ]
        switches = dict.fromkeys(("useJobForCleaning", "removeNodeNotReadyTaint", "setPVOwnerRef"), True)
        state = {"stateDir": str(kubelet.host.state_dir)}
        kubelet.configure({"classes": classes, "nodeRestriction": restriction} | switches | state)
        name = upstream_name(adopted.name, node, unique)
        upstreams = api.create(VOLUMES, upstream_volume(name, node, hostname, unique, adopted))
        agent = kubelet.start_agent()
        until(lambda: api.get(NODES, node)["spec"]["taints"] == [other_taint], "the taint to be lifted")
        assert kubelet.volume_at(adopted).uid == upstreams["metadata"]["uid"]
        assert len(kubelet.volume_at(shared_device).terms) == 3

        for number, path in enumerate((mount, adopted, device, shared_device)):
            used = cluster.bind(f"claim-{number}", kubelet.volume_at(path))
            (path / "data" if path.is_dir() else path).write_bytes(b"secret")
            cluster.release(used.claim.name)
            if not path.is_dir():
                job = until(lambda pv=used: api.get(JOBS, f"cleanup-{pv.name}", unique), "a wipe Job")
                assert kubelet.run_job(job) == 0
                done = {"status": {"succeeded": 1}}
                api.request("patch", JOBS, job["metadata"]["name"], unique, subresource="status", body=done)
            kubelet.volume_at(path, other_than=used)
            assert not (path / "data").exists() if path.is_dir() else b"secret" not in path.read_bytes()
            until(lambda pv=used: cluster.events(pv.uid), "an Event")
        until(lambda: not list(api.items(JOBS, unique)), "the Jobs to be deleted")

        used = cluster.bind("retained", kubelet.volume_at(mount))
        (mount / "data").touch()
        api.patch(VOLUMES, used.name, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
        cluster.release("retained")
        cluster.delete(VOLUMES, used.name)
        until(lambda: any(pv.held for pv in cluster.volumes(node)), "the volume to be held")

        def drive(state):
            wanted = (str(device.resolve()), state)
            return until(lambda: [d for d in cluster.drives(node) if (d.status.device, d.status.state) == wanted])[0]

        serving = drive("Serving")
        api.patch(DRIVES, serving.name, {"spec": {"retire": True, "erase": serving.status.token}})
        until(lambda: drive("Retired").status.erasure, "the erase")
        api.patch(DRIVES, serving.name, {"spec": {"forget": serving.status.token}})
        until(lambda: not api.get(DRIVES, serving.name), "the drive to be forgotten")
        assert agent.stop() == 0
        assert "nodeRestriction" not in agent.log()
