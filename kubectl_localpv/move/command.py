"""Finds the claims that are to move, checks and shows the plan for each, asks, and then takes them in turn."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from common.contract.objects import Claim
from common.contract.volume import ClaimRef
from common.kube.resources import CONFIG_MAPS, PODS, STATEFUL_SETS
from common.runtime.errors import UsageError
from common.runtime.frozen import frozen
from kubectl_localpv.classify.drive_requests import reached_by
from kubectl_localpv.model import own_names
from kubectl_localpv.model.subject import Kind, Subject
from kubectl_localpv.move import plan, preflight
from kubectl_localpv.move.plan import Case, Wish
from kubectl_localpv.move.record import End, Move, Phase
from kubectl_localpv.move.steps import Mover, TakenOver
from kubectl_localpv.observe.agents import read_liveness
from kubectl_localpv.observe.drives import read_drives, read_drives_if_possible
from kubectl_localpv.observe.storage import read_claim_document, read_nodes, read_storage, read_volumes
from kubectl_localpv.session import Session
from kubectl_localpv.text import listing, size


@frozen(kw_only=True)
class Options:
    wish: Wish
    keep_source: bool
    abort: bool
    use_copy: bool
    dry_run: bool
    force: bool
    image: str
    run_as: int | None
    timeout: float


def move(session: Session, target: Subject, options: Options) -> None:
    try:
        _move(session, target, options)
    except TakenOver as error:
        raise UsageError(str(error)) from None


def _move(session: Session, target: Subject, options: Options) -> None:
    claims, begun, wish = _resolve(session, target, options.wish)
    if options.abort:
        _abort(session, target, begun, options)
        return
    if options.use_copy and not begun:
        raise UsageError(f"no move of {target} is under way, so there is no copy to use")
    for saved in begun:
        if _resume(session, saved, options) and (target.kind is Kind.CLAIM or options.dry_run):
            claims = [claim for claim in claims if claim != ClaimRef(saved.namespace, saved.name)]
    if begun and target.kind is not Kind.CLAIM and not options.dry_run:
        claims = _resolve(session, target, options.wish)[0]  # A move that was begun may also have brought one here.
    if not claims and not begun:
        session.terminal.say(f"No claim is on {target}.")

    shown: dict[ClaimRef, Move] = {}
    problems = []
    for claim in claims:
        try:
            if planned := _plan(session, claim, wish, options, [each.destination for each in shown.values()]):
                shown[claim] = planned
        except UsageError as error:
            problems.append(f"{claim}: {error}" if len(claims) > 1 else str(error))
    if problems:
        raise UsageError(f"{'no further claim was moved' if begun else 'nothing was changed'}: {'; '.join(problems)}")
    if not shown or options.dry_run:
        return
    session.confirm(f"Move {listing([str(claim) for claim in shown])}?")
    for claim, agreed in shown.items():
        # Time has passed, so everything is checked again. The move before this one has waited for its pod to be Ready.
        fresh = _plan(session, claim, wish, options, [], agreed=agreed)
        if fresh:
            record = session.api.create(CONFIG_MAPS, fresh.encode(), claim.namespace)
            Mover(session, Move.decode(record), options.timeout).run()


def _resolve(session: Session, target: Subject, wish: Wish) -> tuple[list[ClaimRef], list[Move], Wish]:
    """The claims that the target stands for, the moves of them that were begun, and what they are to leave."""
    api = session.api
    if target.kind is Kind.CLAIM:
        saved = api.get(CONFIG_MAPS, own_names.move_record(target.name), session.namespace)
        return [ClaimRef(session.namespace, target.name)], [Move.decode(saved)] if saved else [], wish
    volumes = [volume for volume in read_volumes(api) if volume.path]
    if target.kind is Kind.NODE:
        nodes, wish = read_nodes(api, labels_only=True), replace(wish, off_nodes=[target.name])
        if target.name not in nodes.by_name:
            raise UsageError(f"there is no Node {target.name}; see kubectl localpv list")
        volumes = [volume for volume in volumes if nodes.node_of(volume) == target.name]
    else:
        with session.needing_drives():
            drives, wish = (
                reached_by(target, read_drives(api, name=target.name)),
                replace(wish, off_drives=[target.name]),
            )
        if not drives:
            raise UsageError(f"there is no drive {target.name}; see kubectl localpv drives")
        volumes = [volume for volume in volumes if volume.name in drives[0].status.volumes]
    namespaces = sorted({volume.claim.namespace for volume in volumes if volume.claim and not volume.unclaimed})
    records = (each for name in namespaces for each in api.items(CONFIG_MAPS, name, {"labelSelector": own_names.MOVE}))
    bound = (volume.claim for volume in volumes if volume.claim and volume.claim_uid and not volume.released)
    claims = [ClaimRef(each.namespace, each.name) for each in bound if not each.name.startswith(own_names.MOVE_PREFIX)]
    uids = {volume.uid for volume in volumes}
    begun = [m for m in map(Move.decode, records) if m.source.uid in uids or ClaimRef(m.namespace, m.name) in claims]
    return sorted(claims, key=str), begun, wish


def _abort(session: Session, target: Subject, begun: Sequence[Move], options: Options) -> None:
    if not begun:
        session.terminal.say(f"No move of {target} is under way.")
    for saved in begun:
        if not saved.phase.can_be_undone:
            again = partial(session.kubectl, "localpv", "move", f"pvc/{saved.name}", "-n", saved.namespace)
            source, end = saved.source, saved.destination
            command = again("--to-node", source.node, "--class", source.storage_class)
            if (source.node, source.storage_class) == (
                end.node,
                end.storage_class,
            ):  # Those flags would name this move.
                command = f"{again('--keep-source')} && {again()}"
            raise UsageError(
                f"it is too late to abort: a pod may have written to {saved.destination.volume}. To move the data "
                f"back, which needs another free volume there, run: {command}"
            )
        if options.dry_run:
            session.terminal.say(f"The move of {saved.namespace}/{saved.name} can be undone.")
            continue
        Mover(session, saved, options.timeout).abort()


def _resume(session: Session, saved: Move, options: Options) -> bool:
    """Ends a move that was begun. Returns False if the claim still has to be moved as the flags ask."""
    wish, end, claim = options.wish, saved.destination, f"{saved.namespace}/{saved.name}"
    same = wish.node in ("", end.node) and wish.storage_class in ("", end.storage_class) and wish.size in (0, end.size)
    if not same and saved.phase.can_be_undone and saved.phase is not Phase.UNDOING:
        raise UsageError(
            f'{claim} is being moved to {size(end.size)} of the class "{end.storage_class}" on {end.node}; '
            "run this without --to-node, --class and --size to go on with that, or with --abort"
        )
    session.terminal.say(f"A move of {claim} to {end.node} was begun, and is in its phase {saved.phase}.")
    _describe_copy(session, saved)  # Anyone who may edit the namespace's ConfigMaps can have written the record.
    if options.dry_run:
        return True
    session.confirm(
        f"Go on with moving {claim} from {saved.source.volume}, whose policy is then {saved.source.policy}?"
    )
    # A workload that never becomes Ready must not block the way back, so such a move can end with its source kept.
    stop_waiting = saved.phase is not Phase.FINISHING and (
        not same or (options.keep_source and not saved.phase.can_be_undone)
    )
    changed = replace(
        saved,
        keep_source=saved.keep_source or options.keep_source,
        force=saved.force or options.force,
        awaited=saved.awaited and not stop_waiting,
    )
    mover = Mover(session, saved, options.timeout)
    if changed != saved:
        mover.save(keep_source=changed.keep_source, force=changed.force, awaited=changed.awaited)
    if options.use_copy and saved.phase.can_be_undone:
        mover.use_copy()
    mover.run()
    return same and mover.move.phase is not Phase.UNDOING


def _plan(
    session: Session,
    claim: ClaimRef,
    wish: Wish,
    options: Options,
    promised: Sequence[End],
    agreed: Move | None = None,
) -> Move | None:
    """Makes every check, and shows the plan unless the user has `agreed` to it. None means that nothing is to move."""
    case = _observe(session, claim)
    if plan.is_there_already(case, wish):
        session.terminal.say(f"{claim} is on {case.volume.name} on {case.node}, as asked; there is nothing to move.")
        return None
    if agreed and (case.claim.uid, case.volume.uid) != (agreed.claim_uid, agreed.source.uid):
        raise UsageError(f"{claim} changed meanwhile, and was not moved; run this again")
    if reasons := list(plan.refusals(case)):
        raise UsageError("; ".join(reasons))
    if (reasons := list(plan.objections(case))) and not options.force:
        raise UsageError(f"{'; '.join(reasons)}; or pass --force")
    destination = plan.destination(case, replace(wish, node=agreed.destination.node) if agreed else wish, promised)
    preflight.check_permissions(session.api, case)
    preflight.check_budgets(session, case)
    volume = case.volume
    draft = Move(
        claim=plan.carried_over(case.document),
        claim_uid=case.claim.uid,
        source=End(
            node=case.node,
            storage_class=volume.storage_class,
            size=min(case.claim.size, volume.capacity),
            volume=volume.name,
            uid=volume.uid,
            policy=volume.policy,
        ),
        destination=destination,
        request=wish.size or case.claim.size,
        first_copy="ReadWriteOncePod" not in (*case.claim.access_modes, *volume.access_modes),
        keep_source=options.keep_source,
        force=options.force,
        image=options.image or preflight.agent_image(session.api, [case.node, destination.node]),
        pod={},
        namespace=claim.namespace,
    )
    preflight.check_quotas(session, case, draft)
    planned = preflight.admitted(session.api, case, draft, options.run_as)
    if not agreed:
        _describe(session, case, planned)
    return planned


def _observe(session: Session, claim: ClaimRef) -> Case:
    api = session.api
    if not (document := read_claim_document(api, claim)):
        raise UsageError(f"there is no claim {claim.name} in the namespace {claim.namespace}; choose another with -n")
    storage, found = read_storage(api, claim.namespace), Claim.decode(document)
    volume = storage.volumes.get(found.volume)
    if found.deleting or not volume or volume.claim_uid != found.uid:
        explain = session.kubectl("localpv", "explain", f"pvc/{claim.name}", "-n", claim.namespace)
        raise UsageError(f"{claim} is {'being deleted' if found.deleting else 'not bound'}; see {explain}")
    if not volume.path:
        raise UsageError(f"{volume.name} is not a local volume; see kubectl describe pv {volume.name}")
    return Case(
        document=document,
        volume=volume,
        storage=storage,
        pod_documents=list(api.items(PODS, claim.namespace, {"labelSelector": f"!{own_names.MOVE}"})),
        sets=list(api.items(STATEFUL_SETS, claim.namespace)),
        drives=read_drives_if_possible(api),
        liveness=read_liveness(api),
    )


def _describe(session: Session, case: Case, planned: Move) -> None:
    say, source, end = session.terminal.say, planned.source, planned.destination
    target = case.storage.volumes.get(end.volume)
    volume = f"{target.name} ({size(target.capacity)}" if target else f"a new volume ({size(end.size)}"
    old = f"{source.volume} ({size(case.volume.capacity)}, {source.storage_class})"
    say(f"{case.claim} moves from {old} on {source.node}")
    say(f"  to {volume}, {end.storage_class}) on {end.node}.")
    _describe_copy(session, planned)
    if pods := [pod.name for pod in case.workload.pods]:
        when = "the last copy" if planned.first_copy else "the whole copy, because the volume is ReadWriteOncePod"
        say(f"  These pods are evicted for {when}: {', '.join(pods)}.")
    if planned.keep_source or source.policy == "Retain" or not case.pod_specs:
        say("  The source is retained, with its data.")
    else:
        say("  The source is wiped once the workload is Ready on the destination, or after its class's wipeAfter.")
    for warning in plan.objections(case):
        session.terminal.warn(f"Warning: {warning}")


def _describe_copy(session: Session, planned: Move) -> None:
    user = planned.pod["securityContext"]["runAsUser"]
    powers = "".join(f" with the capability {name}" for name in planned.pod.get("capabilities", ()))
    session.terminal.say(f"  The copy runs as user {user}{powers}, in the image {planned.image}.")
