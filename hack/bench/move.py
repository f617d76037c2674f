"""`kubectl localpv move` between two real kubelets, beside plain rsync between pods on the same two volumes."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from bench.arena import CLASS, Figure, Pair
from common.contract.volume import PersistentVolume
from common.kube.documents import Json
from common.kube.resources import PODS, STATEFUL_SETS, VOLUMES
from lab import images
from lab.cluster import Cluster
from lab.commands import run
from lab.kubelets import KubeletLab
from lab.wait import until

_GIB = 1 << 30
_FOLDER = "/mnt/bench"
_SERVER = """
printf '[volume]\\npath = /volume\\nuid = 0\\ngid = 0\\nread only = no\\n' >/tmp/conf
exec rsync --daemon --no-detach --config=/tmp/conf
"""
_CLIENT = """
until rsync "$0::" >/dev/null 2>&1; do sleep 0.1; done
date +%s.%N; rsync -aHAXS /volume/ "$0::volume"; date +%s.%N
"""
_FLUSH = "date +%s.%N; sync -f /volume; date +%s.%N; rm /volume/part*; sync -f /volume"


def move_volume(pairs: Sequence[Pair], scale: int, installed: str) -> Iterator[Figure]:
    """Only this project has the command. The lab takes its thread into a private network, so it gets a thread."""
    environment = dict(os.environ)
    try:
        with tempfile.TemporaryDirectory(prefix="lvp-move-") as folder, ThreadPoolExecutor(1) as thread:
            plain, first, stop = thread.submit(_in_lab, Path(folder), scale, installed).result()
    finally:
        os.environ.update(environment)  # The lab removes the proxy settings.
    yield Figure(f"First copy of a move, {scale} GiB", "s", "floor", plain)
    yield Figure(f"First copy of a move, {scale} GiB", "s", pairs[0].name, first)
    yield Figure(f"Workload stopped by a move, {scale} GiB unchanged", "s", pairs[0].name, stop)


def _in_lab(folder: Path, gibibytes: int, installed: str) -> tuple[float, float, float]:
    with closing(images.ImageStore(folder / "images")) as store:
        store.add_base()
        store.build("Dockerfile.agent", images.AGENT)
        with closing(KubeletLab(folder / "lab", [store.archive(images.BASE), store.archive(images.AGENT)])) as lab:
            lab.start()
            return _measure(lab, gibibytes, installed)


def _measure(lab: KubeletLab, gibibytes: int, installed: str) -> tuple[float, float, float]:
    source, destination = lab.ensure_nodes(2)
    for node in source, destination:
        node.add_filesystem(f"{_FOLDER}/disk", gibibytes * _GIB * 3 // 2)
    values = {"image": images.AGENT, "classes": [{"name": CLASS, "hostDir": _FOLDER, "storageClass": True}]}
    lab.helm("install", CLASS, images.CHECKOUT / "deploy/helm/local-volume-provisioner", "--wait", values=values)

    def offered(node: str) -> PersistentVolume | None:
        volumes = map(PersistentVolume.decode, lab.api.items(VOLUMES))
        return next((v for v in volumes if v.phase == "Available" and node in json.dumps(v.terms)), None)

    cluster = Cluster(lab.api)
    cluster.bind("data-db-0", until(lambda: offered(source.name), "the source"))
    cluster.bind("plain", until(lambda: offered(destination.name), "the destination"))
    source.run("sh", "-ec", f"cd {_FOLDER}/disk; head -c {gibibytes}G /dev/urandom | split -b 16M - part; sync -f .")
    labels = {"app": "db"}
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}
    spec = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": _pod("data-db-0", "trap exit TERM; sleep inf & wait")},
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
    }
    lab.api.create(STATEFUL_SETS, {"metadata": {"name": "db"}, "spec": spec}, "default")
    lab.api.create(PODS, {"metadata": {"name": "plain"}, "spec": _pod("plain", _SERVER)}, "default")
    lab.kubectl("wait", "--for=condition=Ready", "--timeout=120s", "pod/plain", "pod/db-0")

    # The move's first copy includes a flush at the destination, so the floor does too.
    address = lab.api.request("get", PODS, "plain", "default")["status"]["podIP"]
    plain = _span(lab.kubectl("exec", "db-0", "--", "sh", "-ec", _CLIENT, address))
    plain += _span(lab.kubectl("exec", "plain", "--", "sh", "-ec", _FLUSH))
    lab.kubectl("delete", "pod/plain", "pvc/plain")
    until(lambda: offered(destination.name), "the destination to be wiped")

    output = run(f"{installed}/kubectl-localpv", "move", "pvc/data-db-0", "--yes", env=lab.env, timeout=3600)
    first, stop = (re.findall(rf"{words} ([\d.]+)s", output)[0] for words in ("First copy: copied in", "stopped for"))
    return plain, float(first), float(stop)


def _pod(claim: str, script: str) -> Json:
    mounts = [{"name": "data", "mountPath": "/volume"}]
    return {
        "containers": [{"name": "c", "image": images.AGENT, "command": ["sh", "-ec", script], "volumeMounts": mounts}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}],
        "terminationGracePeriodSeconds": 1,
    }


def _span(output: str) -> float:
    began, ended = map(float, output.split())
    return ended - began
