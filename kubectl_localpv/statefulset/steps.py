"""The writes of a change. Each step looks first and skips what is done, so a second run carries on from the first."""

from collections.abc import Callable
from contextlib import suppress

from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import NotFound
from common.kube.resources import CLAIMS, CONFIG_MAPS, STATEFUL_SETS
from common.runtime.errors import UsageError
from kubectl_localpv.statefulset import manifest
from kubectl_localpv.statefulset.review import needs_new_set
from kubectl_localpv.statefulset.rollout import replace_pods
from kubectl_localpv.statefulset.saved import config_map_name
from kubectl_localpv.statefulset.underway import Underway, unobserved
from kubectl_localpv.statefulset.validate import WRITE
from kubectl_localpv.terminal import listing


def carry_out(job: Underway, shown: Json | None) -> None:
    """`shown` is the set as it was checked and shown to the user."""
    api = job.session.api
    if shown and "deletionTimestamp" not in shown["metadata"] and not needs_new_set(shown, job.wanted):
        if shown["spec"] != _final(job, job.wanted, shown["spec"]["replicas"])["spec"]:
            _reshape(job, manifest.interim)
        _disown_claims(job, staying=shown["metadata"]["uid"])
    else:
        if shown:
            _retire(job, shown)
        api.create(STATEFUL_SETS, manifest.interim(job.change.new, job.change.replicas), job.namespace, WRITE)
        job.say("Created the set anew.")
    replace_pods(job)
    _reshape(job, lambda entry, count: _final(job, entry, count))
    job.wait(lambda: _restore_managers(job))
    with suppress(NotFound):
        api.delete(CONFIG_MAPS, config_map_name(job.name), job.namespace, uid=job.change.uid)


def update(api: Api, live: Json, new: Json, query: dict[str, str]) -> Json:
    """Fails if the set has changed since it was read."""
    meta = live["metadata"]
    body = new | {"metadata": new["metadata"] | {key: meta[key] for key in ("uid", "resourceVersion")}}
    return api.request("update", STATEFUL_SETS, meta["name"], meta["namespace"], body=body, query=query)


def _retire(job: Underway, shown: Json) -> None:
    """Deletes the set and nothing else.

    Orphaning alone should spare the claims, but the garbage collector works from a cache while the set's controller
    may still be adding owner references. One that it missed would outlive the set, and cost the claim. So first the
    controller is told to add none, and then they are removed here.
    """
    api, uid = job.session.api, shown["metadata"]["uid"]

    def unchanged() -> Json:
        live = job.read()
        specs = [entry["spec"] | {manifest.RETENTION: None} for entry in (live, shown)]
        if live["metadata"]["uid"] != uid or specs[0] != specs[1]:
            raise UsageError(f"something else changed {job.name} after it was checked")
        return live

    def delete() -> str:
        live = job.find()
        if live is None:
            return ""
        if live["metadata"]["uid"] != uid:
            raise UsageError(f"something else created {job.name} again")
        if "deletionTimestamp" in live["metadata"]:
            return f"the old set still has the finalizers {listing(live['metadata'].get('finalizers', []))}"
        live = unchanged()
        version = live["metadata"]["resourceVersion"]
        if "Delete" in live["spec"].get(manifest.RETENTION, {}).values():
            changes = {"metadata": {"resourceVersion": version}, "spec": {manifest.RETENTION: manifest.KEEP_CLAIMS}}
            live = api.patch(STATEFUL_SETS, job.name, changes, job.namespace)
            job.say("Set the claim retention policy to Retain for now.")
        if obstacle := unobserved(live):
            return obstacle
        _disown_claims(job)
        api.delete(STATEFUL_SETS, job.name, job.namespace, uid=uid, version=int(version), propagation="Orphan")
        job.say("Deleted the set, leaving its pods and claims.")
        return "the old set is still there"

    job.wait(delete)


def _disown_claims(job: Underway, staying: str = "") -> None:
    """After this, neither the set's deletion nor a pod's takes a claim with it. `staying` is a set's UID."""
    api = job.session.api

    def would_take(owner: Json, claim: str) -> bool:
        if (owner["apiVersion"], owner["kind"]) == ("v1", "Pod"):  # but an ephemeral volume's claim must keep its pod
            return manifest.is_pod_of(job.wanted, owner["name"]) and claim.endswith(f"-{owner['name']}")
        is_set = (owner["apiVersion"], owner["kind"], owner["name"]) == ("apps/v1", "StatefulSet", job.name)
        return is_set and owner["uid"] != staying

    def attempt() -> None:
        for claim in list(api.items(CLAIMS, job.namespace, metadata_only=True)):
            meta = claim["metadata"]
            owners = meta.get("ownerReferences", [])
            if (kept := [owner for owner in owners if not would_take(owner, meta["name"])]) != owners:
                changes = {"metadata": {"resourceVersion": meta["resourceVersion"], "ownerReferences": kept}}
                with suppress(NotFound):
                    api.patch(CLAIMS, meta["name"], changes, job.namespace)

    job.wait(attempt)


def _final(job: Underway, entry: Json, count: int) -> Json:
    """Keeps what an autoscaler did meanwhile, unless the manifest asks for more."""
    asked = job.wanted["spec"]["replicas"]
    return entry | {"spec": entry["spec"] | {"replicas": max(asked, count) if asked > job.change.replicas else count}}


def _reshape(job: Underway, shape: Callable[[Json, int], Json]) -> None:
    """Updates the set to a form of the manifest, given the number of replicas that it has."""

    def attempt() -> None:
        live = job.read()
        meta, count = live["metadata"], live["spec"]["replicas"]
        new = shape(job.change.new, count)
        marks = {key: meta.get(key, {}) | new["metadata"].get(key, {}) for key in ("labels", "annotations")}
        if live["spec"] != shape(job.wanted, count)["spec"] or any(marks[key] != meta.get(key, {}) for key in marks):
            update(job.session.api, live, new | {"metadata": meta | marks}, WRITE)

    job.wait(attempt)


def _restore_managers(job: Underway) -> None:
    """Gives the fields back to their old managers, or a server-side apply by Helm or kubectl would conflict."""
    live = job.read()["metadata"]
    old, now = (
        [entry for entry in meta.get("managedFields", ()) if entry.get("subresource") != "status"]
        for meta in (job.change.old["metadata"], live)
    )
    if old and now != old:
        changes = {"metadata": {"resourceVersion": live["resourceVersion"], "managedFields": old}}
        job.session.api.patch(STATEFUL_SETS, job.name, changes, job.namespace)
