"""The claims, pods and Secret that a move creates."""

import secrets
from importlib.resources import files

from common.kube.documents import Json
from common.runtime.units import format_bytes
from kubectl_localpv.model import own_names
from kubectl_localpv.move import copier
from kubectl_localpv.move.record import End, Move

# Root needs these to give files any owner, mode and attribute. The Pod Security level "baseline" allows them all.
_TO_WRITE = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP"]
_TO_READ = ["DAC_OVERRIDE"]
# Only a process with this can see or set an extended attribute in the namespace "trusted".
TRUSTED_ATTRIBUTES = "SYS_ADMIN"


def claim_on_source(move: Move) -> Json:
    """The claim as it was, for when the move is undone."""
    return move.claim | {"spec": move.claim["spec"] | {"volumeName": move.source.volume}}


def claim_on_destination(move: Move) -> Json:
    return move.claim | {"spec": _claim_spec(move, move.destination, move.request)}


def source_claim(move: Move) -> Json:
    """It is created at the start, and stays Pending until the source is handed over to it."""
    metadata = {"name": own_names.source_claim(move.name), "labels": move.labels}
    return {"metadata": metadata, "spec": _claim_spec(move, move.source, move.source.size)}


def destination_claim(move: Move) -> Json:
    metadata = {"name": own_names.destination_claim(move.name), "labels": move.labels}
    spec = _claim_spec(move, move.destination, move.destination.size)
    spec.pop("selector", None)  # No volume is made on demand for a claim that has one.
    return {"metadata": metadata, "spec": spec}


def _claim_spec(move: Move, end: End, request: int) -> Json:
    resources = {"requests": {"storage": format_bytes(request)}}
    changes = {"storageClassName": end.storage_class, "volumeName": end.volume, "resources": resources}
    return dict(move.claim["spec"] | changes)


def secret(move: Move) -> Json:
    """A new key, and the program. The pods then run this plugin's version of it, whatever their image is."""
    program = files(copier.__package__).joinpath("copier.py").read_text(encoding="utf-8")
    contents = {"key": f"move:{secrets.token_hex(32)}\n", "copier.py": program}
    metadata = {"name": move.object_name("key"), "labels": move.labels}
    return {"metadata": metadata, "stringData": contents, "immutable": True}


def receiver(move: Move, expect_empty: bool) -> Json:
    """It goes through the scheduler, because a volume is made on demand only for a claim that the scheduler placed."""
    arguments = ["receive", *(["--expect-empty"] if expect_empty else [])]
    pod = _pod(move, "receive", own_names.destination_claim(move.name), arguments, writes=True)
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [move.destination.node]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    pod["spec"]["affinity"] = {"nodeAffinity": required}
    pod["spec"]["containers"][0] |= {
        "env": [{"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
        "startupProbe": {"tcpSocket": {"port": copier.PORT}, "periodSeconds": 1, "failureThreshold": 300},
    }
    return pod


def sender(move: Move, last: bool, address: str, patience: float) -> Json:
    """It bypasses the scheduler, because the source's node is often cordoned or tainted."""
    copy = "first" if not last else "last" if move.first_copy else "only"
    claim = own_names.source_claim(move.name) if last else move.name
    pod = _pod(move, "last" if last else "first", claim, ["send", copy, address, f"{patience:g}"], writes=False)
    pod["spec"] |= {"nodeName": move.source.node, "tolerations": [{"operator": "Exists"}]}
    # With an fsGroup, the kubelet would change the group of every file on the source.
    security = pod["spec"]["securityContext"]
    if (group := security.pop("fsGroup", None)) is not None:
        security["supplementalGroups"] = [*security.get("supplementalGroups", ()), group]
    return pod


def _pod(move: Move, role: str, claim: str, arguments: list[str], writes: bool) -> Json:
    security = {"seccompProfile": {"type": "RuntimeDefault"}, **move.pod["securityContext"]}
    added = [] if security["runAsUser"] else [*(_TO_WRITE if writes else _TO_READ), *move.pod.get("capabilities", ())]
    volume: Json = {"name": "volume", "persistentVolumeClaim": {"claimName": claim}}
    container: Json = {
        "name": "copy",
        "image": move.image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["python3", f"{copier.SECRET}/copier.py", *arguments],
        "resources": move.pod["resources"],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"], "add": added},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "move", "mountPath": copier.SECRET}, {"name": "tmp", "mountPath": "/tmp"}],
    }
    if move.claim["spec"].get("volumeMode") == "Block":
        volume["persistentVolumeClaim"]["readOnly"] = not writes
        container["volumeDevices"] = [{"name": "volume", "devicePath": copier.VOLUME}]
    else:
        # Only this container's mount is read-only. On the claim, that setting could reach the mount that pods share.
        container["volumeMounts"].append({"name": "volume", "mountPath": copier.VOLUME, "readOnly": not writes})
    key = {"name": "move", "secret": {"secretName": move.object_name("key")}}
    spec = {
        "containers": [container],
        "volumes": [volume, key, {"name": "tmp", "emptyDir": {}}],
        "securityContext": security,
        "tolerations": move.pod["tolerations"],
        "imagePullSecrets": move.pod["imagePullSecrets"],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 2,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
    }
    return {"metadata": {"name": move.object_name(role), "labels": move.labels}, "spec": spec}
