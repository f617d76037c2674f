"""Reads the manifest and the cluster, checks and shows the change, and only then starts it."""

from collections.abc import Iterable
from dataclasses import replace

from common.kube.documents import Json
from common.kube.errors import ApiError, Conflict
from common.kube.resources import CONFIG_MAPS, STATEFUL_SETS
from common.runtime.errors import UsageError
from common.runtime.frozen import frozen
from kubectl_localpv.observe.storage import read_storage
from kubectl_localpv.session import Session
from kubectl_localpv.statefulset import manifest, replicas, review, steps, validate
from kubectl_localpv.statefulset.active_change import ActiveChange
from kubectl_localpv.statefulset.placement import place
from kubectl_localpv.statefulset.saved import SavedChange, config_map_name

_UPDATE_ATTEMPTS = 10


@frozen(kw_only=True)
class Options:
    filename: str
    namespace: str  # This is empty unless -n was given.
    dry_run: bool
    force: bool
    timeout: float


def apply(session: Session, options: Options) -> None:
    given, others = manifest.read(options.filename, session.terminal.input)
    name, namespace = given["metadata"]["name"], given["metadata"].get("namespace") or session.namespace
    if options.namespace not in ("", namespace):
        raise UsageError(f"the manifest is for the namespace {namespace}, not {options.namespace}; leave out -n")
    if others:
        session.terminal.warn(f"Warning: only the StatefulSet is applied; the file has {others} more")
    session = replace(session, namespace=namespace)
    live = session.api.get(STATEFUL_SETS, name, namespace)
    if config_map := session.api.get(CONFIG_MAPS, config_map_name(name), namespace):
        _change(session, options, given, live, SavedChange.decode(config_map))
    elif live is None or "deletionTimestamp" in live["metadata"]:
        raise UsageError(f"there is no StatefulSet {name} in the namespace {namespace}; create it with kubectl apply")
    elif not _update(session, options, given, live):
        _change(session, options, given, live, None)


def _update(session: Session, options: Options, given: Json, live: Json) -> bool:
    """Makes an ordinary update. Returns False, with nothing done, if the claim templates rule that out."""
    api, name = session.api, live["metadata"]["name"]
    for _ in range(_UPDATE_ATTEMPTS):
        new = manifest.merge(live, given, session.namespace)
        try:
            wanted = steps.update(api, live, new, validate.DRY_RUN)
            difference = manifest.difference(live, wanted)
            _refuse(name, review.update_refusals(live, wanted))
            if difference and not options.dry_run:
                steps.update(api, live, new, validate.WRITE)
        except Conflict:  # The set's status changes often.
            live = api.request("get", STATEFUL_SETS, name, session.namespace)
            continue
        except ApiError as error:
            if error.status == 422 and review.templates_differ(live, validate.as_created(api, new)):
                return False
            raise
        session.terminal.diff(difference)
        outcome = "configured" if difference else "unchanged"
        session.terminal.say(f"statefulset.apps/{name} {outcome}{' (dry run)' if options.dry_run else ''}")
        return True
    raise UsageError(f"{name} was not updated, because something else keeps changing it; try again")


def _change(session: Session, options: Options, given: Json, live: Json | None, saved: SavedChange | None) -> None:
    api, terminal, name = session.api, session.terminal, given["metadata"]["name"]
    base = live or (saved.new if saved else {})
    new = manifest.merge(base, given, session.namespace)
    wanted = validate.as_created(api, new)
    count = live["spec"]["replicas"] if live else saved.replicas if saved else 0
    change = SavedChange(
        old=saved.old if saved else base,
        new=new,
        replicas=count,
        started=saved.started if saved else api.clock.timestamp(),
    )
    if saved:
        terminal.say(f"Resuming the change that began at {saved.started}.")
    terminal.diff(manifest.difference(change.old, wanted))
    targets = _check(session, options, change, wanted, live, saved)
    change = replace(change, replacing=tuple(dict.fromkeys([*(saved.replacing if saved else ()), *targets])))
    if options.dry_run:
        terminal.say(f"statefulset.apps/{name} replaced (dry run)")
        return
    session.confirm(f"Replace the StatefulSet {session.namespace}/{name}?")
    active = ActiveChange(session, _save(session, change, saved), wanted, options.timeout)
    try:
        steps.carry_out(active, live)
    except (UsageError, ApiError) as error:
        raise UsageError(f"{error}; the change is saved, and the same command resumes it") from None
    terminal.say(f"statefulset.apps/{name} replaced")
    terminal.say(review.reminder(wanted))


def _check(
    session: Session, options: Options, change: SavedChange, wanted: Json, live: Json | None, saved: SavedChange | None
) -> list[str]:
    """Refuses a change that is not safe, and returns the pods to replace.

    Once the old set is gone, little is refused here, and the checks before each eviction take over.
    """
    api, name = session.api, wanted["metadata"]["name"]
    current = live or manifest.interim(change.old, change.replicas)
    deletes = bool(live and "deletionTimestamp" not in live["metadata"] and review.needs_new_set(live, wanted))
    pods = replicas.read_pods(api, current)
    same_pods = current["spec"]["template"] == wanted["spec"]["template"]
    revision = current.get("status", {}).get("updateRevision") if same_pods else None
    targets = replicas.outdated(wanted, replicas.by_ordinal(current, pods), revision)

    refusals = [*review.change_refusals(current, wanted), *review.template_refusals(wanted)]
    if deletes:
        refusals += [] if options.force else review.owner_refusals(current)
        refusals += review.pod_refusals(current, pods, targets)
    if not refusals and (deletes or (saved and review.templates_differ(saved.new, change.new))):
        validate.check_claims_and_pod(api, wanted, with_pod=bool(targets))
        storage = read_storage(api, session.namespace)
        placement = place(wanted, replicas.to_be_made(wanted, pods, targets, storage.claims), pods, storage)
        refusals += placement.problems
        for choice in () if refusals else placement.choices:
            session.terminal.say(choice)
        refusals += validate.missing_permissions(api, session.namespace, name, config_map_name(name), bool(targets))
    _refuse(name, refusals)
    for note in review.notes(change.old, wanted, targets):
        session.terminal.say(note)
    return targets


def _refuse(name: str, reasons: Iterable[str]) -> None:
    if text := "; ".join(reasons):
        raise UsageError(f"{name} was not changed: {text}")


def _save(session: Session, change: SavedChange, saved: SavedChange | None) -> SavedChange:
    if saved and saved == change:
        return saved
    body = change.encode()
    name = body["metadata"]["name"]
    if saved:
        body["metadata"]["uid"] = saved.uid
        stored = session.api.request("update", CONFIG_MAPS, name, session.namespace, body=body)
    else:
        stored = session.api.create(CONFIG_MAPS, body, session.namespace)
    session.terminal.say(f"Saved the old and new manifests in configmap/{name}.")
    return SavedChange.decode(stored)
