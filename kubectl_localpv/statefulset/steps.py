"""The writes of a change. Each step looks first and skips what is done, so a second run carries on from the first."""

from collections.abc import Callable
from contextlib import suppress

from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import NotFound
from common.kube.resources import CLAIMS, CONFIG_MAPS, STATEFUL_SETS
from common.runtime.errors import UsageError
from kubectl_localpv.statefulset import manifest
from kubectl_localpv.statefulset.active_change import ActiveChange, unobserved
from kubectl_localpv.statefulset.review import needs_new_set
from kubectl_localpv.statefulset.rollout import replace_pods
from kubectl_localpv.statefulset.saved import config_map_name
from kubectl_localpv.statefulset.validate import WRITE
from kubectl_localpv.text import listing


def carry_out(active: ActiveChange, shown: Json | None) -> None:
    """`shown` is the set as it was checked and shown to the user."""
    api = active.session.api
    if shown and "deletionTimestamp" not in shown["metadata"] and not needs_new_set(shown, active.wanted):
        if shown["spec"] != _final(active, active.wanted, shown["spec"]["replicas"])["spec"]:
            _update_to(active, manifest.interim)
        _disown_claims(active, staying=shown["metadata"]["uid"])
    else:
        if shown:
            _delete_old_set(active, shown)
        api.create(STATEFUL_SETS, manifest.interim(active.change.new, active.change.replicas), active.namespace, WRITE)
        active.say("Created the set anew.")
    replace_pods(active)
    _update_to(active, lambda entry, count: _final(active, entry, count))
    active.wait(lambda: _restore_managers(active))
    with suppress(NotFound):
        api.delete(CONFIG_MAPS, config_map_name(active.name), active.namespace, uid=active.change.uid)


def update(api: Api, live: Json, new: Json, query: dict[str, str]) -> Json:
    """Fails if the set has changed since it was read."""
    meta = live["metadata"]
    body = new | {"metadata": new["metadata"] | {key: meta[key] for key in ("uid", "resourceVersion")}}
    return api.request("update", STATEFUL_SETS, meta["name"], meta["namespace"], body=body, query=query)


def _delete_old_set(active: ActiveChange, shown: Json) -> None:
    """Deletes the set and nothing else.

    Orphaning alone should spare the claims, but the garbage collector works from a cache while the set's controller
    may still be adding owner references. One that it missed would outlive the set, and cost the claim. So first the
    controller is told to add none, and then they are removed here.
    """
    api, uid = active.session.api, shown["metadata"]["uid"]

    def unchanged() -> Json:
        live = active.read()
        specs = [entry["spec"] | {manifest.RETENTION: None} for entry in (live, shown)]
        if live["metadata"]["uid"] != uid or specs[0] != specs[1]:
            raise UsageError(f"something else changed {active.name} after it was checked")
        return live

    def delete() -> str:
        live = active.find()
        if live is None:
            return ""
        if live["metadata"]["uid"] != uid:
            raise UsageError(f"something else created {active.name} again")
        if "deletionTimestamp" in live["metadata"]:
            return f"the old set still has the finalizers {listing(live['metadata'].get('finalizers', []))}"
        live = unchanged()
        version = live["metadata"]["resourceVersion"]
        if "Delete" in live["spec"].get(manifest.RETENTION, {}).values():
            changes = {"metadata": {"resourceVersion": version}, "spec": {manifest.RETENTION: manifest.KEEP_CLAIMS}}
            live = api.patch(STATEFUL_SETS, active.name, changes, active.namespace)
            active.say("Set the claim retention policy to Retain for now.")
        if obstacle := unobserved(live):
            return obstacle
        _disown_claims(active)
        api.delete(STATEFUL_SETS, active.name, active.namespace, uid=uid, version=int(version), propagation="Orphan")
        active.say("Deleted the set, leaving its pods and claims.")
        return "the old set is still there"

    active.wait(delete)


def _disown_claims(active: ActiveChange, staying: str = "") -> None:
    """After this, neither the set's deletion nor a pod's takes a claim with it.

    The set with the UID `staying` remains an owner.
    """
    api = active.session.api

    def would_take(owner: Json, claim: str) -> bool:
        # The claim of an ephemeral volume has the pod's name at its start, and must keep that pod as its owner.
        if (owner["apiVersion"], owner["kind"]) == ("v1", "Pod"):
            return manifest.is_pod_of(active.wanted, owner["name"]) and claim.endswith(f"-{owner['name']}")
        is_set = (owner["apiVersion"], owner["kind"], owner["name"]) == ("apps/v1", "StatefulSet", active.name)
        return is_set and owner["uid"] != staying

    def attempt() -> None:
        for claim in list(api.items(CLAIMS, active.namespace, metadata_only=True)):
            meta = claim["metadata"]
            owners = meta.get("ownerReferences", [])
            if (kept := [owner for owner in owners if not would_take(owner, meta["name"])]) != owners:
                changes = {"metadata": {"resourceVersion": meta["resourceVersion"], "ownerReferences": kept}}
                with suppress(NotFound):
                    api.patch(CLAIMS, meta["name"], changes, active.namespace)

    active.wait(attempt)


def _final(active: ActiveChange, entry: Json, count: int) -> Json:
    """Keeps what an autoscaler did meanwhile, unless the manifest asks for more."""
    asked = active.wanted["spec"]["replicas"]
    return entry | {
        "spec": entry["spec"] | {"replicas": max(asked, count) if asked > active.change.replicas else count}
    }


def _update_to(active: ActiveChange, shape: Callable[[Json, int], Json]) -> None:
    """Updates the set to a form of the manifest, given the number of replicas that it has."""

    def attempt() -> None:
        live = active.read()
        meta, count = live["metadata"], live["spec"]["replicas"]
        new = shape(active.change.new, count)
        marks = {key: meta.get(key, {}) | new["metadata"].get(key, {}) for key in ("labels", "annotations")}
        if live["spec"] != shape(active.wanted, count)["spec"] or any(marks[key] != meta.get(key, {}) for key in marks):
            update(active.session.api, live, new | {"metadata": meta | marks}, WRITE)

    active.wait(attempt)


def _restore_managers(active: ActiveChange) -> None:
    """Gives the fields back to their old managers, or a server-side apply by Helm or kubectl would conflict."""
    live = active.read()["metadata"]
    old, now = (
        [entry for entry in meta.get("managedFields", ()) if entry.get("subresource") != "status"]
        for meta in (active.change.old["metadata"], live)
    )
    if old and now != old:
        changes = {"metadata": {"resourceVersion": live["resourceVersion"], "managedFields": old}}
        active.session.api.patch(STATEFUL_SETS, active.name, changes, active.namespace)
