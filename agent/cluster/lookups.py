"""Questions that go to the server itself, because no cache can answer them or be trusted to."""

import posixpath
from collections.abc import Iterable

from agent.cluster.view import ClusterView
from agent.model import naming
from agent.model.ownership import is_on
from agent.model.volume import Entry
from common.contract import names
from common.contract.objects import Claim, Node
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.api import Api
from common.kube.errors import Conflict
from common.kube.resources import CLAIMS, VOLUMES

DRY_RUN = {"dryRun": "All"}


def free_name(view: ClusterView, node: Node, entry: Entry, last_name: str) -> str:
    """A name for the entry's new PV, or nothing if its path turns out to have one, which the view then has too."""
    parts = (entry.name, node.name, entry.storage_class)
    short, long = naming.upstream_name(*parts), naming.long_name(*parts, entry.host_path)
    found = {name: view.read(name) for name in dict.fromkeys((short, last_name)) if name}
    name = long if found[short] or last_name == long else short
    if name not in found:
        found[name] = view.read(name)
    if any(pv and is_on(node, pv) and posixpath.normpath(pv.path) == entry.host_path for pv in found.values()):
        return ""
    if found[name]:
        raise Conflict(f"both names for {entry.host_path} are taken; rename it, or delete the PV {name}")
    return name


def live_claim(api: Api, reference: ClaimRef) -> Claim | None:
    """That very claim, and not a later one of its name."""
    document = api.get(CLAIMS, reference.name, reference.namespace) if reference.uid else None
    return Claim.decode(document) if document and document["metadata"]["uid"] == reference.uid else None


def live_claims(api: Api, references: Iterable[ClaimRef]) -> dict[str, str]:
    """For each that still exists, its UID and the name of the PV that it refers to."""
    return {claim.uid: claim.volume for reference in references if (claim := live_claim(api, reference))}


def pvs_of_shared_volume(api: Api, identity: str) -> list[PersistentVolume]:
    query = {"labelSelector": f"{names.SHARED_DISK}={naming.shared_disk_label(identity)}"}
    return [PersistentVolume.decode(document) for document in api.items(VOLUMES, query=query)]


def retain_sticks(api: Api, pv: PersistentVolume) -> bool:
    """Whether the PV could be given the policy Retain. If not, its Delete is a webhook's and nobody's choice."""
    patch = {"metadata": {"uid": pv.uid}, "spec": {"persistentVolumeReclaimPolicy": "Retain"}}
    return PersistentVolume.decode(api.request("patch", VOLUMES, pv.name, body=patch, query=DRY_RUN)).policy == "Retain"
