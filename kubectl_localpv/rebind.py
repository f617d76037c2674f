"""Gives a claim's name to another PV, in such a way that no pod can start on a wrong volume in between.

A claim's volume cannot be changed, so `restore` and `move` delete the claim and create it again. A StatefulSet makes a
missing claim again at once, and its pod would then start on an empty volume. These steps rule that out:

1. The old claim's PV gets the policy Retain. The claim is deleted, but a finalizer keeps it. No pod can start on a
   claim that is being deleted, and a StatefulSet makes no pod for it.
2. The claim's pods are evicted, and a placeholder pod that never runs takes the name of the StatefulSet's replica.
3. The old claim is let go, and the new one is created with the PV's name in `volumeName`. It stays Pending, and so
   do its pods, for as long as the PV's claimRef names an earlier claim.
4. The PV is handed over to the new claim, and the placeholder is deleted.

Each step reads the cluster to see what is left to do, so all of them can be repeated after an interruption.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress

from common.contract import names
from common.contract.objects import LEGACY_CLASS, Claim
from common.contract.pod import Pod
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.documents import Json
from common.kube.errors import Forbidden, NotFound
from common.kube.resources import CLAIMS, PODS, STATEFUL_SETS, VOLUMES, Resource
from common.runtime.errors import UsageError
from common.runtime.frozen import frozen
from kubectl_localpv.apply import evict, hand_over_patch, patch_version
from kubectl_localpv.classify.release import awaited_stamp, may_be_partly_wiped
from kubectl_localpv.classify.workload import Replica, replica_of
from kubectl_localpv.model import own_names
from kubectl_localpv.observe.permissions import Need
from kubectl_localpv.observe.storage import read_claim_document
from kubectl_localpv.session import Session

# These annotations of a claim describe its binding to one PV.
_OF_THE_BINDING = ("pv.kubernetes.io/", "volume.kubernetes.io/", "volume.beta.kubernetes.io/", names.TOGETHER)


def reusable(claim: Json) -> Json:
    """The claim's manifest, without its owners and without whatever ties it to its present volume."""
    meta, spec = claim["metadata"], claim["spec"]
    annotations = {k: v for k, v in meta.get("annotations", {}).items() if not k.startswith(_OF_THE_BINDING)}
    labels = {key: value for key, value in meta.get("labels", {}).items() if key != names.NODE}
    fields = "accessModes", "resources", "selector", "storageClassName", "volumeMode"
    kept = {key: spec[key] for key in fields if key in spec}
    if legacy_class := meta.get("annotations", {}).get(LEGACY_CLASS):
        kept["storageClassName"] = legacy_class
    return {"metadata": {"name": meta["name"], "labels": labels, "annotations": annotations}, "spec": kept}


def needs_to_replace(namespace: str, replica: Replica | None) -> Iterator[Need]:
    """The permissions that it takes to replace a claim that exists."""
    yield Need("get patch", VOLUMES)
    yield Need("create patch delete", CLAIMS, namespace)
    yield Need("create", PODS, namespace, "eviction")
    if replica:
        yield Need("get create delete", PODS, namespace)
        yield Need("patch", STATEFUL_SETS, namespace, name=replica.set_name)


def placeholder(name: str, replica: Replica) -> Json:
    """A pod that is never scheduled. It has the workload's image and no privileges, so that admission takes it."""
    restricted = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    least = {"cpu": "10m", "memory": "32Mi"}
    container = {
        "name": "placeholder",
        "image": replica.pod_spec["containers"][0]["image"],
        "command": ["true"],
        "resources": {"requests": least, "limits": least},
        "securityContext": restricted,
    }
    spec = {
        "containers": [container],
        "schedulingGates": [{"name": own_names.REBINDING}],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
    }
    return {"metadata": {"name": name, "labels": {own_names.REBINDING: "placeholder"}}, "spec": spec}


@frozen(kw_only=True)
class Rebinding:
    session: Session
    namespace: str
    volumes: Mapping[str, str]  # The PVs to work on, each with its UID, since an agent gives its next PV the same name.
    claims: Collection[str]  # The names of the claims that these PVs may have along the way.
    timeout: float

    def wait(self, attempt: Callable[[], str | None]) -> None:
        def unless_over_quota() -> str | None:
            try:
                return attempt()
            except Forbidden as error:
                if "exceeded quota" in str(error):  # A quota counts a deleted object for a moment longer.
                    return str(error)
                raise

        self.session.wait(unless_over_quota, self.timeout)

    def find(self, name: str) -> PersistentVolume | None:
        """The PV, unless it was deleted or given to an unrelated claim."""
        document = self.session.api.get(VOLUMES, name) if name in self.volumes else None
        volume = PersistentVolume.decode(document) if document else None
        if not volume or volume.uid != self.volumes[name] or not volume.claim:
            return None
        return volume if volume.claim.namespace == self.namespace and volume.claim.name in self.claims else None

    def read(self, name: str) -> PersistentVolume:
        if not (volume := self.find(name)):
            raise UsageError(f"something else has deleted {name} or given it away; see {self._explain(name)}")
        return volume

    def set_policy(self, name: str, policy: str, annotations: Mapping[str, str | None] | None = None) -> None:
        """Sets the reclaim policy, and the annotations in the same write. None removes an annotation."""
        notes = annotations or {}

        def attempt() -> str:
            volume = self.read(name)
            if policy == "Retain" and may_be_partly_wiped(volume):
                raise UsageError(f"the wipe of {name} may have begun; see {self._explain(name)}")
            if volume.policy == policy and all(volume.annotations.get(key) == notes[key] for key in notes):
                return ""
            if policy not in ("Retain", volume.policy) and (obstacle := awaited_stamp(volume)):
                return obstacle
            changes = {"metadata": {"annotations": notes}, "spec": {"persistentVolumeReclaimPolicy": policy}}
            stored = patch_version(self.session.api, volume, changes)
            if stored.policy != policy:
                raise UsageError(f"an admission webhook or policy keeps {name} from having the reclaim policy {policy}")
            return ""

        self.wait(attempt)

    def replace_claim(self, manifest: Json) -> None:
        """Steps 1 to 3. Afterwards the claim of that name is one that can bind only the PV in the manifest."""
        name = manifest["metadata"]["name"]
        replica = self._replica(name)
        self.wait(lambda: self._advance_replacement(manifest, replica))
        self.wait(lambda: self._unpin(name))

    def hand_over(self, name: str, claim_name: str, held_for: str = "") -> None:
        """Step 4. A hold of the agent is overruled only if it is the one that the user saw, with the UID `held_for`."""
        api, recipient = self.session.api, ClaimRef(self.namespace, claim_name)

        def attempt() -> str:
            document, volume = read_claim_document(api, recipient), self.read(name)
            if not document or (claim := Claim.decode(document)).deleting or claim.volume != name:
                raise UsageError(f"something else has deleted the claim {recipient}, which was to have {name}")
            if volume.claim_uid == claim.uid and claim.phase == "Bound":
                self._set_wake(CLAIMS, document, None)
                return ""
            if volume.claim == recipient or volume.claim_uid == claim.uid:
                # Kubernetes would otherwise look at the waiting claim again only after up to 15 s.
                self._set_wake(CLAIMS, document, volume.phase)
                return f"Kubernetes has not bound {recipient} to {name}"
            if volume.policy != "Retain" or (volume.held and volume.claim_uid != held_for):
                raise UsageError(f"{name} was changed or held meanwhile, and is left alone; see {self._explain(name)}")
            if volume.claim_uid and not volume.released:
                return f"{name} is still bound to {volume.claim}"
            if obstacle := awaited_stamp(volume):
                return obstacle
            patch_version(api, volume, hand_over_patch(recipient))
            return f"Kubernetes has not bound {recipient} to {name}"

        self.wait(attempt)

    def admit_replica(self, claim_name: str) -> None:
        """Lets the claim's StatefulSet make its pod again, once all of that pod's claims have been replaced."""
        if not (replica := self._replica(claim_name)):
            return
        self._delete_placeholder(replica.pod)
        # A StatefulSet that could not make a pod waits longer after each try, but tries at once when it is edited.
        document = replica.stateful_set
        with suppress(Forbidden, NotFound):
            if replica.wanted and not self.session.api.get(PODS, replica.pod, self.namespace):
                document = self._set_wake(STATEFUL_SETS, document, "now")
            self._set_wake(STATEFUL_SETS, document, None)

    def _unpin(self, claim_name: str) -> None:
        """Removes the finalizer or the pod by which a deleted claim was kept."""
        api = self.session.api
        document = read_claim_document(api, ClaimRef(self.namespace, claim_name))
        if document and own_names.REBINDING in (finalizers := document["metadata"].get("finalizers", [])):
            self._set_finalizers(document, [each for each in finalizers if each != own_names.REBINDING])
        self._delete_placeholder(_keeper(claim_name))

    def _advance_replacement(self, manifest: Json, replica: Replica | None) -> str:
        api, name = self.session.api, manifest["metadata"]["name"]
        if not (document := api.get(CLAIMS, name, self.namespace)):
            api.create(CLAIMS, manifest, self.namespace)
            return ""
        claim = Claim.decode(document)
        if claim.volume == manifest["spec"]["volumeName"] and not claim.deleting and claim.phase != "Lost":
            return ""
        if obstacle := self._retain_volume_of(claim):
            return obstacle

        documents = list(api.items(PODS, self.namespace))
        placeholders = {each["metadata"]["name"] for each in documents if _is_placeholder(each)}
        pods = (Pod.decode(each) for each in documents if not _is_placeholder(each))
        users = [pod for pod in pods if (pod.node and name in pod.claims) or (replica and pod.name == replica.pod)]
        exposed = replica if replica and replica.pod not in placeholders else None
        if (exposed or not replica) and _keeper(name) not in placeholders:
            document = self._pin(document, exposed, users)
        if not claim.deleting:
            version = int(document["metadata"]["resourceVersion"])
            api.delete(CLAIMS, name, self.namespace, uid=claim.uid, version=version)
            return f"the claim {claim} is still there"
        if users:
            return self._stop(users)
        if exposed:
            api.create(PODS, placeholder(exposed.pod, exposed), self.namespace)
        self._unpin(name)
        return f"the claim {claim} waits for its finalizers"

    def _retain_volume_of(self, claim: Claim) -> str:
        """No claim is let go before its PV has been seen with the policy Retain."""
        document = self.session.api.get(VOLUMES, claim.volume) if claim.volume else None
        if not document or (volume := PersistentVolume.decode(document)).claim_uid != claim.uid:
            return ""
        notes = {} if volume.name in self.volumes else {own_names.DISPLACED: claim.uid}
        if volume.policy == "Retain" and notes.items() <= volume.annotations.items():
            return ""
        changes = {"metadata": {"annotations": notes}, "spec": {"persistentVolumeReclaimPolicy": "Retain"}}
        patch_version(self.session.api, volume, changes)
        return f"{volume.name} does not have the reclaim policy Retain"

    def _pin(self, document: Json, replica: Replica | None, users: list[Pod]) -> Json:
        """Makes the claim outlast its pods, so that neither its StatefulSet nor a GitOps tool finds its name free."""
        meta = document["metadata"]
        if own_names.REBINDING in (finalizers := meta.get("finalizers", [])):
            return document
        if "deletionTimestamp" not in meta:
            return self._set_finalizers(document, [*finalizers, own_names.REBINDING])
        if replica and (node := next((pod.node for pod in users if pod.node), "")):
            # A deleted claim takes no new finalizer, but it stays while a scheduled pod refers to it.
            keeper = placeholder(_keeper(meta["name"]), replica)
            keeper["spec"] |= {
                "schedulingGates": [],
                "nodeName": node,
                "tolerations": [{"operator": "Exists"}],
                "volumes": [{"name": "kept", "persistentVolumeClaim": {"claimName": meta["name"]}}],
            }
            self.session.api.create(PODS, keeper, self.namespace)
        return document

    def _stop(self, pods: list[Pod]) -> str:
        for pod in pods:
            if not pod.deleting and not evict(self.session.api, self.namespace, pod):
                delete = self.session.kubectl("delete", "pod", pod.name, "-n", self.namespace)
                return f"a disruption budget does not let {pod.name} go; to stop it anyway, run: {delete}"
        return f"the pod {pods[0].name} has not stopped"

    def _replica(self, claim_name: str) -> Replica | None:
        return replica_of(claim_name, self.session.api.items(STATEFUL_SETS, self.namespace))

    def _delete_placeholder(self, name: str) -> None:
        if (pod := self.session.api.get(PODS, name, self.namespace)) and _is_placeholder(pod):
            with suppress(NotFound):
                self.session.api.delete(PODS, name, self.namespace, uid=pod["metadata"]["uid"])

    def _set_finalizers(self, claim: Json, finalizers: list[str]) -> Json:
        meta = claim["metadata"]
        changes = {"metadata": {"resourceVersion": meta["resourceVersion"], "finalizers": finalizers}}
        return self.session.api.patch(CLAIMS, meta["name"], changes, self.namespace)

    def _set_wake(self, resource: Resource, document: Json, value: str | None) -> Json:
        if document["metadata"].get("annotations", {}).get(own_names.WAKE) == value:
            return document
        changes = {"metadata": {"annotations": {own_names.WAKE: value}}}
        return self.session.api.patch(resource, document["metadata"]["name"], changes, self.namespace)

    def _explain(self, volume: str) -> str:
        return self.session.kubectl("localpv", "explain", f"pv/{volume}")


def _keeper(claim_name: str) -> str:
    return names.shorten(f"localpv-keep-{claim_name}", 63)


def _is_placeholder(pod: Json) -> bool:
    return own_names.REBINDING in pod["metadata"].get("labels", {})
