"""`replace`: gives up a claim whose drive is dead, so that its pod starts again on an empty volume."""

from contextlib import suppress

from common.contract.objects import Claim
from common.contract.replacement import is_dead, is_out_of_order, recovered_too_late
from common.contract.replacement_steps import Progress, Replacement, read_workload
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.api import Api
from common.kube.errors import NotFound
from common.kube.resources import CLAIMS, PODS, VOLUMES
from common.runtime.errors import UsageError
from kubectl_localpv.classify.replacement import Case, objections, warnings
from kubectl_localpv.classify.volume import is_readable
from kubectl_localpv.observe.agents import read_liveness
from kubectl_localpv.observe.storage import read_claim, read_local_volume, read_storage, read_volumes
from kubectl_localpv.session import Session
from kubectl_localpv.text import size

_POLL = 0.5


def replace_claim(session: Session, name: str, force: bool, timeout: float) -> None:
    api, wanted = session.api, ClaimRef(session.namespace, name)
    claim = read_claim(api, wanted)
    if (not claim or not _is_dead(api, claim)) and (leftover := _leftover(api, wanted, claim)):
        session.terminal.say(f"{leftover.name} is {leftover.health}, and was left by an earlier claim {wanted}")
        session.confirm(f"Finish that replacement, and delete {leftover.name}?")
        _finish(session, leftover, force=False, timeout=timeout)
        return

    shown = _observe(api, wanted)
    _refuse(session, shown, force)
    _describe(session, shown)
    _check_permissions(api, shown)
    session.confirm(f"Give up the data of {wanted} for good?")

    case = _observe(api, wanted)
    _refuse(session, case, force)
    volume = read_local_volume(api, case.volume.name)  # The health is read last, so that it is the freshest fact.
    if case.stakes != shown.stakes or is_dead(volume) != is_dead(shown.volume):
        raise UsageError(f"nothing was changed: {wanted}, its volume or its pods changed meanwhile; run this again")
    if not case.claim.deleting:
        api.delete(CLAIMS, name, wanted.namespace, uid=case.claim.uid)
        session.terminal.say(f"Deleted the claim {wanted}")
    _finish(session, case.volume, force and not is_dead(volume), timeout)


def _is_dead(api: Api, claim: Claim) -> bool:
    document = api.get(VOLUMES, claim.volume) if claim.volume else None
    return document is not None and is_dead(PersistentVolume.decode(document))


def _leftover(api: Api, wanted: ClaimRef, claim: Claim | None) -> PersistentVolume | None:
    """The dead PV of a run that was interrupted after the claim had gone."""
    for volume in read_volumes(api):
        earlier = str(volume.claim) == str(wanted) and volume.claim_uid not in ("", claim.uid if claim else "")
        if earlier and is_dead(volume) and volume.policy == "Delete":
            return volume
    return None


def _observe(api: Api, wanted: ClaimRef) -> Case:
    if not (claim := read_claim(api, wanted)):
        raise UsageError(f"there is no claim {wanted.name} in the namespace {wanted.namespace}; choose another with -n")
    volume = read_local_volume(api, claim.volume) if claim.volume else None
    if not volume or volume.claim_uid != claim.uid:
        explain = f"kubectl localpv explain pvc/{wanted.name} -n {wanted.namespace}"
        raise UsageError(f"{claim} is not bound, so there is nothing to replace; see {explain}")
    return Case(claim=claim, volume=volume, workload=read_workload(api, wanted), liveness=read_liveness(api))


def _refuse(session: Session, case: Case, force: bool) -> None:
    if not force and case.claim.deleting and case.workload.pods and not case.volume.health and case.volume.claim:
        raise UsageError(f"{recovered_too_late(case.volume.name, case.volume.claim)}; or pass --force to give it up")
    if not force and (reasons := "; and ".join(objections(case))):
        look = session.kubectl("localpv", "explain", f"pvc/{case.claim.name}", "-n", case.claim.namespace)
        if is_readable(case.volume):
            look += f". To keep its data, run {_move(session, case)}"
        raise UsageError(f"nothing was changed: {reasons}. See {look}, or pass --force to give up its data anyway")


def _move(session: Session, case: Case) -> str:
    return session.kubectl("localpv", "move", f"pvc/{case.claim.name}", "-n", case.claim.namespace)


def _describe(session: Session, case: Case) -> None:
    terminal, volume, workload = session.terminal, case.volume, case.workload
    where = f"{volume.path}{case.node and ' on '}{case.node}, {size(volume.capacity)}"
    terminal.say(f"{case.claim} is on {volume.name} ({where}), which is {volume.health or 'healthy'}")
    if volume.policy != "Delete":
        terminal.say(f"  The claim is deleted. The PV stays with its data, because its policy is {volume.policy}.")
    else:
        fate = "and so is the PV" if is_out_of_order(volume) else "and the volume is wiped"
        terminal.say(f"  The claim is deleted, {fate}. All of its data is lost.")
    if workload.pods:
        terminal.say(f"  These pods are deleted: {', '.join(pod.name for pod in workload.pods)}.")
    if workload.made_again_by:
        terminal.say(f"  Then {workload.made_again_by} makes the claim again, empty.")
    if is_readable(volume):
        terminal.say(f"  Its data can still be read. To keep it, run this instead: {_move(session, case)}")
    for warning in (*objections(case), *warnings(case, read_storage(session.api, case.claim.namespace))):
        terminal.warn(f"Warning: {warning}")


def _check_permissions(api: Api, case: Case) -> None:
    """A claim's deletion cannot be undone, so dry runs show beforehand that the other steps will be allowed."""
    targets = [(CLAIMS, case.claim.name, case.claim.namespace)]
    targets += [(PODS, pod.name, case.claim.namespace) for pod in case.workload.pods]
    targets += (
        [(VOLUMES, case.volume.name, "")] if is_out_of_order(case.volume) and case.volume.policy == "Delete" else []
    )
    for resource, name, namespace in targets:
        with suppress(NotFound):
            api.request("delete", resource, name, namespace, body={"dryRun": ["All"]})


def _finish(session: Session, volume: PersistentVolume, force: bool, timeout: float) -> None:
    assert volume.claim
    terminal, clock, claim = session.terminal, session.api.clock, volume.claim
    replacement = Replacement(
        api=session.api,
        claim=claim,
        volume=volume.name,
        forced=force,
        on_pod_deleted=lambda pod: terminal.say(f"Deleted the pod {pod.name}"),
        on_volume_deleted=lambda dead: terminal.say(f"Deleted the PV {dead.name}"),
    )
    about_claim = session.kubectl("localpv", "explain", f"pvc/{claim.name}", "-n", claim.namespace)
    about_volume = session.kubectl("localpv", "explain", f"pv/{volume.name}")
    began = clock.monotonic()
    while not (progress := replacement.advance()).finished:
        if progress is Progress.RECOVERED:
            raise UsageError(recovered_too_late(volume.name, claim))
        if timeout and clock.monotonic() - began > timeout:
            what, look = (volume.name, about_volume) if progress is Progress.VOLUME_KEPT else (claim, about_claim)
            raise UsageError(f"{what} is still there after {timeout:g}s; see {look}, then run this again to finish")
        clock.sleep(_POLL)
    if progress is Progress.VOLUME_LEFT:
        terminal.say(f"{volume.name} is released, and was not deleted; see: {about_volume}")
    terminal.say(f"The old claim is gone. To follow the new one: {about_claim}")
