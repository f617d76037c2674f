"""Objects as an agent, or local-static-provisioner, sends them."""

from common.contract import names
from common.contract.ownership import provisioned_by

NODE_UID = "0b5a1c0e-0000-4000-8000-000000000000"


def term(key, *values, operator="In", kind="matchExpressions"):
    return {kind: [{"key": key, "operator": operator, "values": list(values)}]}


def affinity(*terms):
    return {"required": {"nodeSelectorTerms": list(terms)}}


def upstream_name(entry, node, storage_class):
    value = 0x811C9DC5  # FNV-1a
    for byte in f"{entry}{node}{storage_class}".encode():
        value = (value ^ byte) * 0x01000193 % 2**32
    return f"local-pv-{value:x}"


def upstream_volume(name, node, hostname, storage_class, path):
    spec = {
        "storageClassName": storage_class,
        "capacity": {"storage": "16Mi"},
        "accessModes": ["ReadWriteOnce"],
        "persistentVolumeReclaimPolicy": "Delete",
        "local": {"path": str(path)},
        "nodeAffinity": affinity(term(names.HOSTNAME, hostname)),
    }
    annotations = {names.PROVISIONED_BY: provisioned_by(node, NODE_UID)}
    return {"metadata": {"name": name, "annotations": annotations}, "spec": spec}


def marks(node):
    """What an agent adds to a PV when it adopts it."""
    return {"metadata": {"labels": {names.NODE: names.label_value(node)}, "annotations": {names.NODE_NAME: node}}}


def pinned_to(*nodes):
    terms = [term("metadata.name", node, kind="matchFields") for node in nodes]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


def wipe_job(name, node, account, image):
    container = {
        "name": "cleaner",
        "image": image,
        "command": ["/local-provisioner"],
        "args": ["--state-dir=/state", "--wipe-job={}"],
    }
    pod = {
        "containers": [container],
        "restartPolicy": "OnFailure",
        "serviceAccountName": account,
        "affinity": pinned_to(node),
    }
    labels = {names.HOSTNAME: names.label_value(node), "pvuuid": "1"}
    return {"metadata": {"name": name, "labels": labels}, "spec": {"template": {"spec": pod}}}


def upstream_job(name, node, folder):
    """It names no account, is pinned by a nodeSelector, and runs the cleaner itself."""
    mounts = {"disks": folder, "dev": "/dev"}
    container = {
        "name": "cleaner",
        "image": "localhost/sig-storage/local-volume-provisioner:v2.9.0",
        "command": ["/scripts/shred.sh", "2"],
        "env": [{"name": "LOCAL_PV_BLKDEVICE", "value": f"{folder}/a"}],
        "securityContext": {"privileged": True},
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
    }
    pod = {
        "containers": [container],
        "restartPolicy": "OnFailure",
        "nodeSelector": {names.HOSTNAME: node},
        "tolerations": [{"operator": "Exists"}],
        "volumes": [{"name": name, "hostPath": {"path": path}} for name, path in mounts.items()],
    }
    labels = {names.HOSTNAME: node, "pv": "a", "pvuuid": "1"}
    return {"metadata": {"name": name, "labels": labels}, "spec": {"template": {"spec": pod}}}


def upstream_event(name, node, namespace):
    """Its source has no host."""
    source = {"component": provisioned_by(node, NODE_UID)}
    return {"metadata": {"name": name}, "involvedObject": {"namespace": namespace}, "source": source, "count": 1}


def merged(base, patch):
    """As a JSON merge patch does it."""
    if not isinstance(patch, dict):
        return patch
    result = base | {key: merged(base.get(key) or {}, value) for key, value in patch.items()}
    return {key: value for key, value in result.items() if value is not None}
