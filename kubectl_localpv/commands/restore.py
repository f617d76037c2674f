"""`restore`: brings deleted claims back, bound to their data.

It first sets the policy Retain on every PV, which stops the clock, and saves on the PV what it has to put back. Only
then does it check the rest and ask, so that no deadline passes and no pod ends while a question is open.
"""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import groupby

from common.contract import names
from common.contract.conditions import Health
from common.contract.objects import Claim
from common.contract.pod import Pod
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.api import DRY_RUN
from common.kube.documents import Json
from common.kube.errors import ApiError, Conflict, Forbidden
from common.kube.resources import CLAIMS, NAMESPACES, PODS, STATEFUL_SETS, VOLUMES
from common.runtime.errors import UsageError
from common.runtime.frozen import frozen
from common.runtime.units import format_bytes
from kubectl_localpv.classify.release import RETAIN_PATCH, against_restore, may_be_partly_wiped
from kubectl_localpv.classify.workload import Replica, replica_of
from kubectl_localpv.model import own_names
from kubectl_localpv.model.subject import Kind, Subject
from kubectl_localpv.observe.permissions import denied
from kubectl_localpv.observe.storage import is_being_deleted, read_local_volume, read_volumes
from kubectl_localpv.rebind import Rebinding, needs_to_replace, placeholder, reusable
from kubectl_localpv.session import Session
from kubectl_localpv.text import listing, size

VERSION = 1
_MADE_TOGETHER = timedelta(minutes=1)  # A StatefulSet makes all of a pod's missing claims within this time.
_DEADLINE_PATIENCE = 3.0  # A running agent writes the deadline on a released PV well within this many seconds.


@frozen(kw_only=True)
class _Namespace:
    name: str
    claims: dict[str, Json]
    pods: list[Pod]
    sets: list[Json]
    is_being_deleted: bool  # Kubernetes deletes its claims only after its pods, which may take minutes.

    def claim(self, name: str) -> Claim | None:
        claim = Claim.decode(self.claims[name]) if name in self.claims else None
        return replace(claim, deleting=True) if claim and self.is_being_deleted else claim

    def is_deleted(self, name: str) -> bool:
        return not (claim := self.claim(name)) or claim.deleting

    def was_made_again_with(self, name: str, other: str) -> bool:
        """For a claim that has taken the name of a deleted one: whether the other is as new as that."""
        if self.is_deleted(name) or self.is_deleted(other):
            return False
        one, two = (
            datetime.fromisoformat(self.claims[each]["metadata"]["creationTimestamp"]) for each in (name, other)
        )
        return two > one - _MADE_TOGETHER

    def used_with(self, name: str) -> set[str]:
        """The other claims of the pods that use this one, or that a StatefulSet will make for it."""
        replica = replica_of(name, self.sets)
        others = {other for pod in self.pods if name in pod.claims for other in pod.claims}
        return others.union(replica.claim_names if replica else ()) - {name}


@frozen(kw_only=True)
class _Restore:
    """One claim to bring back."""

    volume: PersistentVolume
    policy: str  # The PV had this before the restore began.
    manifest: Json
    in_the_way: Claim | None  # This is the deleted claim that a pod keeps, or a newer one of the same name.
    pods: list[Pod]  # These are stopped.
    replica: Replica | None
    rebinding: Rebinding

    @property
    def claim(self) -> ClaimRef:
        return ClaimRef(self.rebinding.namespace, self.manifest["metadata"]["name"])

    @property
    def group(self) -> str:
        """Claims that one pod uses have the same group."""
        return self.replica.pod if self.replica else min((pod.name for pod in self.pods), default=self.claim.name)


def restore(session: Session, subjects: Sequence[Subject], timeout: float, partial: bool) -> None:
    """With no subjects, it restores every deleted claim of the namespace."""
    named = [read_local_volume(session.api, each.name) for each in subjects if each.kind is Kind.VOLUME]
    wanted = [each.name for each in subjects if each.kind is Kind.CLAIM]
    namespaces = {volume.claim.namespace for volume in named if volume.claim}
    namespaces |= {session.namespace} if wanted or not namespaces else set()
    if len(namespaces) > 1:
        raise UsageError(f"nothing was changed: restore one namespace at a time, not {listing(sorted(namespaces))}")
    namespace = _read_namespace(session, namespaces.pop())
    volumes, problems = _choose(session, namespace, named, wanted, everything=not subjects)

    restores = []
    for volume in volumes:
        try:
            restores.append(_keep(session, namespace, volume, timeout))
        except (UsageError, ApiError) as error:  # The wipes of the others must be stopped all the same.
            problem = f"{volume.name} may not be retained: {error}" if isinstance(error, ApiError) else str(error)
            problems[volume.claim.name if volume.claim else volume.name] = problem
    restores = [each for each in restores if partial or _has_all_its_data(session, namespace, each, problems)]
    if restores:
        try:
            _check_and_ask(session, namespace, restores)
        except (UsageError, ApiError) as error:
            kept = listing([each.volume.name for each in restores])
            reason = str(error).removeprefix("nothing was changed: ")
            raise UsageError(f"no claim was restored, but the data stays on {kept}, with Retain: {reason}") from None
        for _, group in groupby(sorted(restores, key=lambda each: each.group), key=lambda each: each.group):
            _bring_back(session, list(group))
    if problems:
        raise UsageError("; ".join(problems.values()))


def _has_all_its_data(session: Session, namespace: _Namespace, each: _Restore, problems: Collection[str]) -> bool:
    """A pod must not start with only some of its data. `problems` names the claims that cannot be restored."""
    if lacking := sorted(namespace.used_with(each.claim.name).intersection(problems)):
        session.terminal.warn(
            f"Warning: {each.volume.name} is retained, but {each.claim} is not restored without its pod's other claim "
            f"{lacking[0]}. To do without that one, pass --partial"
        )
    return not lacking


def _read_namespace(session: Session, name: str) -> _Namespace:
    api = session.api
    return _Namespace(
        name=name,
        claims={claim["metadata"]["name"]: claim for claim in api.items(CLAIMS, name)},
        pods=list(map(Pod.decode, api.items(PODS, name))),
        sets=list(api.items(STATEFUL_SETS, name)),
        is_being_deleted=is_being_deleted(api, name),
    )


def _choose(
    session: Session, namespace: _Namespace, named: list[PersistentVolume], wanted: list[str], everything: bool
) -> tuple[list[PersistentVolume], dict[str, str]]:
    """The PVs to restore, and by a claim's name why it has none."""
    candidates: dict[str, list[PersistentVolume]] = {}
    for volume in read_volumes(session.api):
        if volume.path and volume.claim and volume.claim.namespace == namespace.name and _is_lost(volume, namespace):
            candidates.setdefault(volume.claim.name, []).append(volume)
    if everything:
        wanted = [name for name in candidates if not name.startswith(own_names.MOVE_PREFIX)]
        if not wanted:
            session.terminal.say(f"No volume has the data of a deleted claim of the namespace {namespace.name}.")
    by_name = {volume.claim.name if volume.claim else volume.name: volume for volume in named}
    if len(by_name) < len({volume.name for volume in named}):
        raise UsageError("nothing was changed: two of these PVs had claims of the same name; choose one")

    queue = list(dict.fromkeys([*by_name, *wanted]))
    problems: dict[str, str] = {}
    for name in queue:
        claim = namespace.claim(name)
        found = [by_name[name]] if name in by_name else _likeliest(candidates.get(name, []), claim)
        # A pod must not start with only some of its data, so its deleted claims are restored together.
        is_displaced = bool(claim and found and claim.volume not in {each.name for each in found})
        together = {
            other
            for other in namespace.used_with(name) & candidates.keys()
            if namespace.is_deleted(other) or (is_displaced and namespace.was_made_again_with(name, other))
        }
        together |= {other for other, volumes in candidates.items() if any(name in _begun_with(v) for v in volumes)}
        queue += sorted(together - set(queue))
        if len(found) == 1:
            by_name[name] = found[0]
        elif found:
            choices = ", ".join(f"pv/{each.name}" for each in found)
            deadlines = "".join(f". {each.name} is wiped at {each.wipe_at}" for each in found if each.wipe_at)
            problems[name] = f"several volumes have had a claim {name}; restore one of {choices}{deadlines}"
        elif claim and not claim.deleting:
            session.terminal.say(f"{claim} exists, and no earlier claim of that name has left a volume to restore")
        else:
            look = session.kubectl("localpv", "list", "-n", namespace.name)
            problems[name] = f"no volume has the data of a claim {namespace.name}/{name}; see {look}"
    return list(by_name.values()), problems


def _likeliest(found: list[PersistentVolume], claim: Claim | None) -> list[PersistentVolume]:
    """Of the PVs that have had a claim of one name. A restore that was declined long ago must not hide newer data."""
    if own := [each for each in found if claim and each.claim_uid == claim.uid]:
        return own
    whole = [each for each in found if not may_be_partly_wiped(each)]
    if any(map(_was_begun, whole)):
        return [each for each in whole if _was_begun(each) or each.policy == "Delete"]
    return whole or found


def _begun_with(volume: PersistentVolume) -> list[str]:
    """The claims that an interrupted restore of this PV was bringing back with it. Their pod may be gone by now."""
    with suppress(UsageError):
        return list((_saved(volume) or {}).get("together", ()))
    return []


def _is_lost(volume: PersistentVolume, namespace: _Namespace) -> bool:
    """Whether its claim was deleted. A PV that an earlier restore has displaced is restored only by its own name."""
    assert volume.claim
    if _was_begun(volume):
        return True
    claim = namespace.claim(volume.claim.name)
    deleted = not claim or claim.uid != volume.claim_uid or claim.deleting
    return deleted and volume.claim_uid not in ("", volume.annotations.get(own_names.DISPLACED))


def _was_begun(volume: PersistentVolume) -> bool:
    try:
        return _saved(volume) is not None
    except UsageError:  # That is reported if this PV is chosen, and does not keep others from being restored.
        return True


def _saved(volume: PersistentVolume) -> Json | None:
    """What an interrupted restore has saved on the PV, unless the PV has had another claim since."""
    if not (text := volume.annotations.get(own_names.RESTORE)):
        return None
    with suppress(ValueError, KeyError, TypeError):
        if (saved := json.loads(text))["version"] == VERSION and saved["policy"] and saved["claim"]["spec"]:
            same_name = volume.claim and volume.claim.name == saved["claim"]["metadata"]["name"]
            return dict(saved) if same_name and (volume.claim_uid == saved["uid"] or not volume.released) else None
    raise UsageError(
        f"the annotation {own_names.RESTORE} of {volume.name} is damaged, or is not of version {VERSION}; "
        "use the plugin that wrote it, or remove it"
    )


def _keep(session: Session, namespace: _Namespace, volume: PersistentVolume, timeout: float) -> _Restore:
    """Stops the PV from being wiped, and works out the rest."""
    volume = _await_deadline(session, volume)
    saved, claim = _saved(volume), namespace.claim(volume.claim.name) if volume.claim else None
    if reason := against_restore(volume, claim, begun=saved is not None):
        raise UsageError(reason)
    assert volume.claim
    name = volume.claim.name
    rebinding = Rebinding(
        session=session, namespace=namespace.name, volumes={volume.name: volume.uid}, claims=[name], timeout=timeout
    )
    if own_names.source_claim(name) in namespace.claims:
        rebinding.set_policy(volume.name, "Retain")
        abort = session.kubectl("localpv", "move", f"pvc/{name}", "-n", namespace.name, "--abort")
        raise UsageError(f"{volume.name} is retained, but {volume.claim} is being moved; finish that, or run {abort}")
    replica = replica_of(name, namespace.sets)
    if not saved:
        own = namespace.claims[name] if claim and claim.uid == volume.claim_uid else None
        manifest = reusable(own) if own else _manifest_for(volume, name, replica)
        saved = {"version": VERSION, "uid": volume.claim_uid, "policy": volume.policy, "claim": manifest}
        saved["together"] = sorted(namespace.used_with(name))
    is_back = claim and claim.volume == volume.name and not claim.deleting and claim.phase != "Lost"
    if not (is_back and claim and claim.uid == volume.claim_uid):
        rebinding.set_policy(volume.name, "Retain", {own_names.RESTORE: json.dumps(saved), names.WIPE_NOW: None})
    if volume.health.code in (Health.MISSING, Health.DIFFERENT):
        raise UsageError(
            f"{volume.name} is {volume.health}, so a pod would not find the data of {volume.claim} there; the PV is "
            "kept, so run this again once its disk is back"
        )
    in_the_way = None if is_back else claim
    return _Restore(
        volume=volume,
        policy=saved["policy"],
        manifest=saved["claim"] | {"spec": saved["claim"]["spec"] | {"volumeName": volume.name}},
        in_the_way=in_the_way,
        pods=[pod for pod in namespace.pods if in_the_way and pod.node and name in pod.claims],
        replica=replica,
        rebinding=rebinding,
    )


def _await_deadline(session: Session, volume: PersistentVolume) -> PersistentVolume:
    """Just after a release, the agent has not yet said whether it keeps the data for a while."""
    clock = session.api.clock
    began = clock.monotonic()
    while may_be_partly_wiped(volume) and not volume.status and clock.monotonic() - began < _DEADLINE_PATIENCE:
        clock.sleep(0.1)
        with suppress(UsageError):
            volume = now if (now := read_local_volume(session.api, volume.name)).uid == volume.uid else volume
    return volume


def _manifest_for(volume: PersistentVolume, name: str, replica: Replica | None) -> Json:
    """The claim is gone, so it is made from its StatefulSet's template if there is one, and otherwise from the PV."""
    spec: Json = {"accessModes": list(volume.access_modes)}
    spec["resources"] = {"requests": {"storage": format_bytes(volume.capacity)}}
    manifest = {"metadata": {"name": name}, "spec": spec}
    if replica:
        manifest = reusable(replica.claim)
        if Claim.decode(replica.claim).size > volume.capacity:
            manifest["spec"]["resources"] = spec["resources"]
    manifest["spec"] |= {"storageClassName": volume.storage_class, "volumeMode": volume.mode}
    return manifest


def _check_and_ask(session: Session, namespace: _Namespace, restores: Sequence[_Restore]) -> None:
    api = session.api
    _check_namespace(session, namespace.name)
    _check_other_claims(session, namespace, restores)
    for each in restores:
        _describe(session, each)
        if not each.in_the_way:
            continue
        if missing := list(denied(api, needs_to_replace(namespace.name, each.replica))):
            raise UsageError("; ".join(missing))
        objects = [(CLAIMS, each.manifest)]
        objects += [(PODS, placeholder(each.replica.pod, each.replica))] if each.replica else []
        for resource, manifest in objects:
            try:
                api.create(resource, manifest, namespace.name, DRY_RUN)
            except (Conflict, Forbidden) as error:  # The objects that these take the place of still exist.
                if isinstance(error, Forbidden) and "exceeded quota" not in str(error):
                    raise
    # The agent may have held a volume because its data is not that claim's.
    if doubtful := [str(each.claim) for each in restores if each.in_the_way or each.volume.held]:
        session.confirm(f"Restore {listing(doubtful)}?")


def _check_other_claims(session: Session, namespace: _Namespace, restores: Sequence[_Restore]) -> None:
    """A pod may be all that keeps a deleted claim that is not being restored, such as one of another provisioner."""
    others = {name: pod for each in restores for pod in each.pods for name in pod.claims}
    for name in sorted(others.keys() - {each.claim.name for each in restores}):
        claim = namespace.claim(name)
        document = session.api.get(VOLUMES, claim.volume) if claim and claim.deleting and claim.volume else None
        if claim and document and PersistentVolume.decode(document).policy != "Retain":
            retain = session.kubectl("patch", "pv", claim.volume, "-p", RETAIN_PATCH)
            raise UsageError(f"{claim} was deleted too, and would go with the pod {others[name].name}; run {retain}")


def _check_namespace(session: Session, name: str) -> None:
    create = session.kubectl("create", "namespace", name)
    with suppress(Forbidden):
        if not (document := session.api.get(NAMESPACES, name)):
            raise UsageError(f"the namespace {name} is missing; run {create}, and then this command again")
        if "deletionTimestamp" in document["metadata"]:
            wait = session.kubectl("wait", "--for=delete", f"namespace/{name}", "--timeout=10m")
            raise UsageError(f"the namespace {name} is being deleted; run {wait} && {create}, and then this again")


def _describe(session: Session, each: _Restore) -> None:
    say, volume, other = session.terminal.say, each.volume, each.in_the_way
    say(f"{volume.name} ({size(volume.capacity)}) has the data of {each.claim}")
    if volume.held:
        say(f"  The agent held it: {volume.held}")
    if other and other.volume == volume.name:
        say("  A deletion cannot be taken back, so the claim is made again on the same volume.")
    elif other:
        fate = f"Its volume {other.volume} is retained until you release it." if other.volume else "It has no volume."
        say(f"  A newer claim has that name, and is deleted. {fate}")
    for pod in each.pods:
        fate = f"its {pod.controller} makes it again" if pod.controller else "nothing will make it again"
        say(f"  The pod {pod.name} is stopped, and {fate}.")


def _bring_back(session: Session, group: Sequence[_Restore]) -> None:
    """No claim of a pod is bound before all of them are in place, so that the pod cannot start with only some."""
    try:
        for each in group:
            each.rebinding.replace_claim(each.manifest)
        for each in group:
            each.rebinding.hand_over(each.volume.name, each.claim.name, held_for=each.volume.claim_uid)
        for each in group:
            rebinding, name = each.rebinding, each.volume.name
            rebinding.admit_replica(each.claim.name)
            rebinding.set_policy(name, each.policy, {own_names.RESTORE: None, own_names.DISPLACED: None})
            session.terminal.say(f"{each.claim} is bound to {name} again, whose reclaim policy is {each.policy}")
    except UsageError as error:
        raise UsageError(f"{error}. The data is kept; run this again to go on") from None
