"""Other nodes' objects, in bulk. They go straight into etcd, which takes seconds where the API takes many minutes."""

import base64
import http.client
import itertools
import json
import uuid
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from common.contract import names
from common.contract.drive import DRIVES, DriveState
from common.contract.self_report import SelfReport
from common.kube.documents import Json
from common.kube.resources import LEASES
from lab.control_plane import ControlPlane

VOLUMES_PER_NODE = 10
_FOLDERS = {
    "Node": "minions",
    "PersistentVolume": "persistentvolumes",
    "PersistentVolumeClaim": "persistentvolumeclaims",
    "Lease": "leases",
    DRIVES.kind: f"{DRIVES.group}/{DRIVES.plural}",
}
_BOUND = {"pv.kubernetes.io/bind-completed": "yes", "pv.kubernetes.io/bound-by-controller": "yes"}


def _uid(name: str) -> str:
    return str(uuid.UUID(names.digest(name)))


def _object(kind: str, name: str, metadata: Json, spec: Json, status: Json) -> Json:
    metadata = {"name": name, "uid": _uid(name), "creationTimestamp": "2026-01-01T00:00:00Z", **metadata}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec, "status": status}


def node(name: str) -> Json:
    """About 12 KB, as a cloud node with 50 images is."""
    labels = {names.HOSTNAME: name} | {f"example.com/label-{n}": f"value-{n}" for n in range(15)}
    annotations = {f"example.com/annotation-{n}": f"{name}-{'x' * 60}" for n in range(5)}
    repository = "registry.example.com/team/service"
    images = [
        {
            "names": [f"{repository}-{n}@sha256:{names.digest(str(n)) * 2}", f"{repository}-{n}:v1.2.{n}"],
            "sizeBytes": 1 << 28,
        }
        for n in range(50)
    ]
    conditions = [
        {
            "type": kind,
            "status": str(kind == "Ready"),
            "reason": f"Kubelet{kind}",
            "message": "the kubelet is posting status",
        }
        for kind in ("MemoryPressure", "DiskPressure", "PIDPressure", "Ready")
    ]
    room = {"cpu": "64", "memory": "256Gi", "pods": "110"}
    status = {"images": images, "conditions": conditions, "capacity": room, "allocatable": room}
    return _object("Node", name, {"labels": labels, "annotations": annotations}, {"providerID": f"x://{name}"}, status)


def volume(number: int, on: str, storage_class: str) -> Json:
    here = {"matchExpressions": [{"key": names.HOSTNAME, "operator": "In", "values": [on]}]}
    spec = {
        "storageClassName": storage_class,
        "capacity": {"storage": "100Gi"},
        "accessModes": ["ReadWriteOnce"],
        "volumeMode": "Filesystem",
        "persistentVolumeReclaimPolicy": "Delete",
        "local": {"path": f"/mnt/disks/ssd{number}"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
    }
    metadata = {
        "labels": {names.NODE: on},
        "annotations": {names.PROVISIONED_BY: f"local-volume-provisioner-{on}-{_uid(on)}"},
        "finalizers": ["kubernetes.io/pv-protection"],
    }
    return _object("PersistentVolume", f"pv-{on}-{number}", metadata, spec, {"phase": "Available"})


def nodes_with_bound_pairs(numbers: range, storage_class: str, each: int = VOLUMES_PER_NODE) -> Iterator[Json]:
    for name in (f"other-{number}" for number in numbers):
        yield node(name)
        for pv in (volume(number, name, storage_class) for number in range(each)):
            claim = f"data-{pv['metadata']['name']}"
            pv["spec"]["claimRef"] = {"namespace": "default", "name": claim, "uid": _uid(claim)}
            pv["status"] = {"phase": "Bound"}
            yield pv
            same = {key: pv["spec"][key] for key in ("storageClassName", "accessModes", "volumeMode")}
            spec = same | {"volumeName": pv["metadata"]["name"], "resources": {"requests": pv["spec"]["capacity"]}}
            metadata = {"namespace": "default", "annotations": _BOUND, "finalizers": ["kubernetes.io/pvc-protection"]}
            status = {"phase": "Bound", "capacity": pv["spec"]["capacity"], "accessModes": same["accessModes"]}
            yield _object("PersistentVolumeClaim", claim, metadata, spec, status)


def as_published(document: Json) -> Json:
    """A PV gets the labels and annotations that an agent gives it. Any other object stays as it is."""
    if document["kind"] == "PersistentVolume":
        meta, digest = document["metadata"], names.digest(document["metadata"]["name"])
        ours = {"disk": f"wwid:eui.{digest[:16]}", "model": "Example NVMe", "serial": digest[:12], "spec-hash": digest}
        ours |= {"node-name": meta["labels"][names.NODE], "last-claim": f"{_uid(digest)}/{digest[:16]}"}
        meta["annotations"] |= {names.PREFIX + key: value for key, value in ours.items()}
        meta["labels"] |= {f"{names.PREFIX}kind": "nvme", f"{names.PREFIX}disk": digest}
    return document


def agents(numbers: range, storage_class: str) -> Iterator[Json]:
    """What the agents of those nodes keep beside their PVs. The Leases last for a day."""
    report = SelfReport(version="0.0.0", classes=(storage_class,)).annotations()
    renewed = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
    for name in (f"other-{number}" for number in numbers):
        labels = {"labels": {names.NODE: name}}
        held = {"holderIdentity": name, "leaseDurationSeconds": 86_400, "renewTime": renewed}
        lease = _object("Lease", f"agent-{name}", labels | {"namespace": "default", "annotations": report}, held, {})
        yield lease | {"apiVersion": f"{LEASES.group}/{LEASES.version}"}
        status = {"node": name, "device": "/dev/nvme1n1", "model": "Example NVMe", "state": DriveState.SERVING}
        status |= {"serial": _uid(name)}
        volumes = {"volumes": [f"pv-{name}-{number}" for number in range(VOLUMES_PER_NODE)]}
        drive = _object(DRIVES.kind, f"{name}-drive", labels | {"generation": 1}, {}, status | volumes)
        yield drive | {"apiVersion": f"{DRIVES.group}/{DRIVES.version}"}


def store(plane: ControlPlane, objects: Iterable[Json]) -> None:
    """Stops the API server meanwhile, so that it comes back with them all in its cache."""

    def put(document: Json) -> Json:
        meta = document["metadata"]
        key = "/".join(filter(None, ("/registry", _FOLDERS[document["kind"]], meta.get("namespace"), meta["name"])))
        encoded = (base64.b64encode(text.encode()).decode() for text in (key, json.dumps(document)))
        return {"requestPut": dict(zip(("key", "value"), encoded, strict=True))}

    plane.apiserver.kill()
    connection = http.client.HTTPConnection(plane.etcd.url.removeprefix("http://"))
    puts = map(put, objects)
    while batch := list(itertools.islice(puts, 128)):
        connection.request("POST", "/v3/kv/txn", json.dumps({"success": batch}))
        reply = connection.getresponse()
        if (answer := reply.read()) and reply.status != 200:
            raise RuntimeError(f"etcd refused a batch: {answer[:300]!r}")
    connection.close()
    plane.restart_apiserver()
