"""Reads volumes, claims, classes and Nodes."""

from common.contract.objects import Claim, Node, StorageClass
from common.contract.on_demand import room_label
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import Forbidden
from common.kube.resources import CAPACITIES, CLAIMS, NAMESPACES, NODES, STORAGE_CLASSES, VOLUMES
from common.runtime.errors import UsageError
from kubectl_localpv.model.storage import NodeIndex, Storage


def read_volumes(api: Api) -> list[PersistentVolume]:
    return [PersistentVolume.decode(document) for document in api.items(VOLUMES)]


def read_local_volume(api: Api, name: str) -> PersistentVolume:
    if not (document := api.get(VOLUMES, name)):
        raise UsageError(f"there is no PV {name}; see kubectl localpv list")
    if not (volume := PersistentVolume.decode(document)).path:
        raise UsageError(f"{name} is not a local volume; see kubectl describe pv {name}")
    return volume


def read_nodes(api: Api, labels_only: bool = False) -> NodeIndex:
    return NodeIndex(map(Node.decode, api.items(NODES, metadata_only=labels_only)))


def read_claim(api: Api, reference: ClaimRef) -> Claim | None:
    """The claim that has this name now, whatever its UID is."""
    document = read_claim_document(api, reference)
    return Claim.decode(document) if document else None


def read_claim_document(api: Api, reference: ClaimRef) -> Json | None:
    return api.get(CLAIMS, reference.name, reference.namespace) if reference.name and reference.namespace else None


def is_being_deleted(api: Api, namespace: str) -> bool:
    """False too if the user may not read the Namespace."""
    try:
        return "deletionTimestamp" in (api.get(NAMESPACES, namespace) or {}).get("metadata", {})
    except Forbidden:
        return False


def read_classes(api: Api) -> dict[str, StorageClass]:
    return {entry.name: entry for entry in map(StorageClass.decode, api.items(STORAGE_CLASSES))}


def read_advertised(api: Api) -> frozenset[str] | None:
    """The classes on demand that have a CSIStorageCapacity, or None if the user may not list those."""

    def selects_room(capacity: Json) -> bool:
        selector = capacity.get("nodeTopology", {})
        keys = [*selector.get("matchLabels", ()), *(rule["key"] for rule in selector.get("matchExpressions", ()))]
        return room_label(capacity["storageClassName"]) in keys

    try:
        return frozenset(each["storageClassName"] for each in api.items(CAPACITIES) if selects_room(each))
    except Forbidden:
        return None


def read_storage(api: Api, namespace: str) -> Storage:
    # Claims are read first, so that one that binds meanwhile finds its volume reserved for it.
    claims = {claim.name: claim for claim in map(Claim.decode, api.items(CLAIMS, namespace))}
    classes = read_classes(api)
    volumes = {volume.name: volume for volume in read_volumes(api)}
    return Storage(
        volumes=volumes, nodes=read_nodes(api), classes=classes, claims=claims, advertised=read_advertised(api)
    )
