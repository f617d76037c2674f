"""The settings, credentials and start-up script of a node's kubelet and containerd."""

import json
import resource
import shutil
from pathlib import Path

from common.kube.documents import Json
from lab import images
from lab.node_boot import HOME
from lab.node_plane import BRIDGE, GATEWAY, NETWORK, NodePlane

_CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.BASE}"
restrict_oom_score_adj = true  # lowering a score takes a capability that a CI machine may lack
disable_apparmor = true  # a profile would be loaded for the whole machine
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{HOME}/cni" }}
"""


def _kubelet_settings(address: str) -> Json:
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": address,
        "healthzPort": 0,
        "authentication": {"x509": {"clientCAFile": f"{HOME}/ca.crt"}},
        "cgroupDriver": "cgroupfs",
        "failCgroupV1": False,
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "makeIPTablesUtilChains": False,
        "resolvConf": "",
        "clusterDNS": [GATEWAY],  # nothing answers there, but without one every pod gets a warning
        "volumePluginDir": f"{HOME}/plugins",
        # The disk is the whole machine's, and no image can be pulled again.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "0%"},
        "volumeStatsAggPeriod": "5s",
        "syncFrequency": "3s",  # by default, a ConfigMap edit takes over a minute to reach a pod
    }


def _pod_network(prefix: str) -> Json:
    addresses = {"subnet": NETWORK, "rangeStart": f"{prefix}.2", "rangeEnd": f"{prefix}.254", "gateway": GATEWAY}
    bridge = {"type": "bridge", "bridge": BRIDGE, "ipam": {"type": "host-local", "ranges": [[addresses]]}}
    return {"cniVersion": "1.0.0", "name": "lab", "plugins": [bridge]}


def address_of(number: int) -> str:
    return f"{GATEWAY.rsplit('.', 2)[0]}.{number}.1"


def write_node_files(folder: Path, name: str, number: int, plane: NodePlane) -> None:
    """The node has to see that folder at HOME."""
    address = address_of(number)
    shutil.copytree(Path(__file__).with_name("node"), folder)
    shutil.copy(plane.authority, folder / "ca.crt")
    plane.write_kubeconfig(folder / "kubelet.conf", f"/O=system:nodes/CN=system:node:{name}")
    (folder / "address").write_text(address)
    (folder / "containerd.toml").write_text(_CONTAINERD)
    (folder / "kubelet.json").write_text(json.dumps(_kubelet_settings(address)))
    (folder / "cni").mkdir()
    (folder / "cni/lab.conflist").write_text(json.dumps(_pod_network(address.rpartition(".")[0])))
