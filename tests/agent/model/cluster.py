"""The model's Kubernetes: PVs, claims, their controllers, and a history that a watch can lag behind.

It stands in for a control plane only so that every ordering can be chosen by a seed. The rules here are shown on a
real one in test_no_leak.py, test_no_loss.py, test_restores.py and test_admission.py.
"""

import itertools
from dataclasses import dataclass, replace

from agent.model.pvs import mark_label
from common.contract import names
from common.kube.errors import Conflict, Forbidden, NotFound
from common.runtime.units import parse_bytes

PROTECTION = "kubernetes.io/pv-protection"
NAMESPACE = "db"
_DELETE = {"spec": {"persistentVolumeReclaimPolicy": "Delete"}}
ALTERATIONS = {  # the verbs that each applies to, and its merge patch
    "Delete on new PVs": ("create", _DELETE),
    "Delete on every write": ("create patch", _DELETE),
    "no label": ("create patch", {"metadata": {"labels": {names.NODE: None}}}),
    "no stamp": ("create patch", {"metadata": {"annotations": {names.LAST_CLAIM: None}}}),
}


def merged(document, patch):
    """A JSON merge patch. Documents are never changed in place, so the history can share them."""
    if not isinstance(patch, dict):
        return patch
    result = dict(document) if isinstance(document, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key), value)
    return result


class Pv:
    """A reading of a PV that owes nothing to the agent's."""

    def __init__(self, document):
        meta, spec = document["metadata"], document["spec"]
        self.document = document
        self.name, self.uid, self.finalizers = meta["name"], meta["uid"], meta.get("finalizers", [])
        self.deleting = "deletionTimestamp" in meta
        self.labelled = names.NODE in meta.get("labels", {})
        self.notes = meta.get("annotations", {})
        self.disk = self.notes.get(names.DISK)
        self.held = names.HELD in self.notes
        self.path, self.policy = spec["local"]["path"], spec["persistentVolumeReclaimPolicy"]
        self.capacity = parse_bytes(spec["capacity"]["storage"])
        self.ref = spec.get("claimRef")
        self.claim_uid = (self.ref or {}).get("uid", "")
        self.stamp = self.notes.get(names.LAST_CLAIM, "")
        self.phase = document["status"]["phase"]

    def open_to(self, claim_name):
        set_aside = self.ref and (self.ref["namespace"], self.ref["name"]) != (NAMESPACE, claim_name)
        return not (self.deleting or self.claim_uid or set_aside) and self.phase == "Available"

    def __str__(self):
        claim = f"{self.ref['name']}:{self.claim_uid[:8]}" if self.ref else "-"
        notes = [self.notes[key][:70] for key in (names.HELD, names.STATUS, names.HEALTH) if key in self.notes]
        flags = " deleting" * self.deleting + " unlabelled" * (not self.labelled)
        return f"{self.uid} {self.path} {self.disk} {self.phase} {self.policy} {claim}{flags} {notes or ''}"


@dataclass
class Claim:
    name: str
    uid: str
    volume: str
    path: str
    disk: object = None  # the one that its pod has open
    stopped: bool = False
    size: int = 1


class Kubernetes:
    def __init__(self):
        self.volumes = {}
        self.elsewhere = {}  # the PVs of another node, which no restore touches
        self.claims = {}
        self.history = []  # (before, after); a change's resource version is its place here, from 1
        self.denied, self.alteration = (), ""
        self._uids = itertools.count(1)

    def uid(self, kind):
        return f"{kind}{next(self._uids)}"

    def create(self, document):
        if (name := document["metadata"]["name"]) in self.volumes:
            raise Conflict(f"{name} exists", 409)
        made = {"metadata": {"uid": self.uid("pv"), "finalizers": [PROTECTION]}, "status": {"phase": "Pending"}}
        return self._store(name, merged(self.admitted("create", document), made))

    def admitted(self, verb, document):
        """What the webhook makes of one of the agent's writes."""
        verbs, change = ALTERATIONS.get(self.alteration, ("", {}))
        is_spared = self.alteration == "no label" and "deletionTimestamp" in document["metadata"]
        return merged(merged({}, document), change if verb in verbs and not is_spared else {})

    def forces_delete(self, verb):
        verbs, change = ALTERATIONS.get(self.alteration, ("", {}))
        return verb in verbs and change is _DELETE

    def refuse_if_denied(self, verb):
        if verb in self.denied:
            raise Forbidden(f"a webhook denied the {verb}", 403)

    def backup(self):
        return dict(self.volumes), dict(self.claims), len(self.history)

    def restore(self, backup, bump_revision):
        volumes, claims, revision = backup
        self.volumes, self.claims = dict(volumes), dict(claims)
        self.history = [(None, None)] * (max(revision, len(self.history)) if bump_revision else revision)

    def apply(self, saved, whole):
        """A saved manifest. `kubectl apply` leaves what that does not mention, and `kubectl replace` does not."""
        meta, spec = saved.document["metadata"], saved.document["spec"]
        changes = {"metadata": {"labels": meta["labels"], "annotations": meta["annotations"]}, "spec": spec}
        document = self.volumes[saved.name].document
        if whole:
            document = merged(document, {"metadata": {"labels": None, "annotations": None}, "spec": None})
        return self._store(saved.name, merged(document, changes))

    def patched(self, name, changes, admit=False):
        document = merged(self._existing(name, changes.get("metadata", {})).document, changes)
        return self.admitted("patch", document) if admit else document

    def patch(self, name, changes, admit=False):
        document, pv = self.patched(name, changes, admit), self.volumes[name]
        if pv.deleting and not document["metadata"].get("finalizers"):
            return self._remove(pv)
        return pv if document == pv.document else self._store(name, document)

    def delete(self, name, preconditions=None):
        pv = self._existing(name, preconditions or {})
        return self.patch(name, {"metadata": {"deletionTimestamp": "now"}}) if pv.finalizers else self._remove(pv)

    def set_finalizers(self, pv, finalizers):
        self.patch(pv.name, {"metadata": {"finalizers": finalizers}})

    def bind(self, pv, name):
        claim = self.claims[name] = Claim(name, self.uid("claim"), pv.name, pv.path)
        self.patch(pv.name, {"spec": {"claimRef": {"namespace": NAMESPACE, "name": name, "uid": claim.uid}}})
        return claim

    def bind_elsewhere(self, disk):
        name, mark = f"elsewhere-{disk}", {names.DISK: mark_label(disk), names.NODE: "node-2"}
        meta = {"name": name, "uid": self.uid("pv"), "resourceVersion": "1", "labels": mark}
        spec = {"local": {"path": "/mnt/elsewhere"}, "accessModes": [], "persistentVolumeReclaimPolicy": "Delete"}
        spec |= {"claimRef": {"namespace": NAMESPACE, "name": name, "uid": self.uid("claim")}}
        document = {"metadata": meta | {"annotations": {names.DISK: disk}}, "status": {"phase": "Bound"}}
        self.elsewhere[name] = Pv(document | {"spec": spec | {"capacity": {"storage": "1Gi"}}})
        return self.elsewhere[name]

    def is_bound_elsewhere(self, disk):
        return f"elsewhere-{disk}" in self.elsewhere

    def claim_of(self, pv):
        return next((claim for claim in self.claims.values() if claim.uid == pv.claim_uid), None)

    def control(self, pv):
        """One write of the binder or of PV protection. False if neither has anything to do."""
        claim = self.claim_of(pv)
        if claim and not claim.volume:  # it waits for a volume on demand. A backup keeps the claim as it was
            self.claims[claim.name] = claim = replace(claim, volume=pv.name, path=pv.path)
        elsewhere = claim and claim.volume != pv.name
        phase = "Available" if not pv.claim_uid else "Bound" if claim and not elsewhere else "Released"
        if elsewhere and pv.policy != "Delete":  # from now on it is set aside for the next claim of that name
            self.patch(pv.name, {"spec": {"claimRef": {"uid": None}}})
        elif phase != pv.phase:
            self.patch(pv.name, {"status": {"phase": phase}})
        elif pv.deleting and phase != "Bound" and PROTECTION in pv.finalizers:
            self.set_finalizers(pv, [each for each in pv.finalizers if each != PROTECTION])
        else:
            return False
        return True

    def run_controllers(self):
        while any([self.control(pv) for pv in list(self.volumes.values())]):  # noqa: C419 (each PV gets its turn)
            pass

    def events(self, after, until):
        """As a watch on the agent's label reports them: a PV that loses the label counts as deleted."""
        for version, (old, new) in enumerate(self.history[after:until], after + 1):
            if new and new.labelled:
                yield "MODIFIED", new.document
            elif old and old.labelled:
                yield "DELETED", merged(old.document, {"metadata": {"resourceVersion": str(version)}})
            else:
                yield "BOOKMARK", {"metadata": {"resourceVersion": str(version)}}

    def _existing(self, name, preconditions):
        if (pv := self.volumes.get(name)) is None:
            raise NotFound(f"there is no {name}", 404)
        meta = pv.document["metadata"]
        if any(preconditions.get(key, meta[key]) != meta[key] for key in ("uid", "resourceVersion")):
            raise Conflict(f"{name} has changed", 409)
        return pv

    def _store(self, name, document):
        pv = Pv(merged(document, {"metadata": {"resourceVersion": str(len(self.history) + 1)}}))
        self.history.append((self.volumes.get(name), pv))
        self.volumes[name] = pv
        return pv

    def _remove(self, pv):
        self.history.append((self.volumes.pop(pv.name), None))
        return pv
