"""Takes a move from its saved phase to its end, or back to the source.

No pod can start on an empty or half-copied volume, or write to the source after the last copy, because of who has each
PV. This holds at every step, also while no plugin is running:

    Phase                 The source belongs to    The destination belongs to    The workload's claim
    preparing, copying    the workload's claim     the temporary claim "-to"     is bound to the source
    stopping, verified    the claim "-from"        the temporary claim "-to"     names the destination, and is Pending
    switching and later   the claim "-from"        the workload's claim          is bound to the destination

The last copy reads the source through the claim "-from", which can bind only after the workload's old claim and all its
pods have gone. The destination is handed over only after that copy was verified. rebind.py has the steps in between.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from common.contract import names
from common.contract.conditions import Health
from common.contract.objects import Claim
from common.contract.pod import Pod
from common.contract.replacement_steps import read_workload
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.documents import Json
from common.kube.errors import ApiError, NotFound, Unavailable
from common.kube.resources import CLAIMS, CONFIG_MAPS, PODS, STATEFUL_SETS
from common.runtime.errors import UsageError
from kubectl_localpv.apply import evict
from kubectl_localpv.classify.release import awaited_stamp, may_be_partly_wiped
from kubectl_localpv.classify.workload import replica_of
from kubectl_localpv.model import own_names
from kubectl_localpv.move import manifests
from kubectl_localpv.move.copying import Copying, DestinationNotEmpty
from kubectl_localpv.move.plan import SOURCE_HEALTH, carried_over
from kubectl_localpv.move.record import Move, Phase
from kubectl_localpv.observe.storage import is_being_deleted, read_claim, read_claim_document, read_local_volume
from kubectl_localpv.rebind import Rebinding
from kubectl_localpv.session import Session
from kubectl_localpv.text import listing

_TIDYING_PATIENCE = 15.0


class _Paused(UsageError):
    """The move has to wait, but nothing is wrong with it, so its first copy is not thrown away."""


class TakenOver(Exception):
    """Another run of the plugin has changed the record, so this one must not write again."""


class Mover:
    def __init__(self, session: Session, move: Move, timeout: float) -> None:
        self.move = move
        self._unguarded = session.api
        self._session = replace(session, api=session.api.guarded(self._has_the_record))
        self._timeout = timeout
        self._claim = ClaimRef(move.namespace, move.name)
        self._say = session.terminal.say

    def run(self) -> None:
        """A failure before the switch puts the workload back on its source."""
        try:
            self._go_on()
        except (UsageError, ApiError) as error:
            if isinstance(error, _Paused | Unavailable) or self.move.phase is Phase.UNDOING:
                raise
            if not self.move.phase.can_be_undone:
                raise UsageError(f"{error}; the source is kept, so run this again to go on") from None
            self._pause_without_source(f"{error}; ")
            self._session.terminal.warn(f"Warning: the move failed, and is being undone: {error}")
            if isinstance(error, DestinationNotEmpty):
                self._keep_destination()
            # The source's drive may be dying, which its agent can take minutes to report.
            self.save(phase=Phase.UNDOING, keep_copy=bool(self.move.stopped))
            self._undo()
            raise UsageError(
                f"{self._claim} was not moved, and is still on {self.move.source.volume}: {error}"
            ) from None

    def abort(self) -> None:
        if self.move.phase is not Phase.UNDOING:
            self._pause_without_source()
            self.save(phase=Phase.UNDOING)
        self.run()

    def use_copy(self) -> None:
        """Has the next `run` take the destination as it is, although no last copy has been verified."""
        if not self._source_problem():
            raise UsageError("--use-copy is only for a move whose source was lost while its workload was stopped")
        self._session.confirm(
            f"{self.move.destination.volume} may lack recent writes, or have half of them. Give it to {self._claim}?"
        )
        self._check_destination()
        self._copying.stop("receive")
        self._copying.discard("first", "last")
        self.save(phase=Phase.VERIFIED, keep_source=True)

    def save(self, **changes: Any) -> None:
        """The write fails if another run has saved something since this one read the record."""
        move = replace(self.move, **changes)
        name = own_names.move_record(move.name)
        self.move = Move.decode(
            self._session.api.request("update", CONFIG_MAPS, name, move.namespace, body=move.encode())
        )

    def _has_the_record(self) -> bool:
        saved = self._unguarded.get(CONFIG_MAPS, own_names.move_record(self.move.name), self.move.namespace)
        if not saved or saved["metadata"]["resourceVersion"] != self.move.version:
            raise TakenOver(f"another command has taken over the move of {self._claim}; this one has stopped")
        return True

    @property
    def _rebinding(self) -> Rebinding:
        move = self.move
        return Rebinding(
            session=self._session,
            namespace=move.namespace,
            volumes={end.volume: end.uid for end in (move.source, move.destination) if end.uid},
            claims=(move.name, own_names.source_claim(move.name), own_names.destination_claim(move.name)),
            timeout=self._timeout,
        )

    @property
    def _copying(self) -> Copying:
        return Copying(self._rebinding, self.move)

    def _go_on(self) -> None:
        steps = {
            Phase.PREPARING: self._prepare,
            Phase.COPYING: self._copy_while_running,
            Phase.STOPPING: self._stop_and_copy,
            Phase.VERIFIED: self._let_go_of_destination,
            Phase.SWITCHING: self._switch,
            Phase.STARTING: self._await_workload,
        }
        while step := steps.get(self.move.phase):
            step()
        if self.move.phase is Phase.UNDOING:
            self._undo()
        else:
            self._finish()

    def _prepare(self) -> None:
        api, move = self._session.api, self.move
        for manifest in manifests.source_claim(move), manifests.destination_claim(move):
            if not api.get(CLAIMS, manifest["metadata"]["name"], move.namespace):
                api.create(CLAIMS, manifest, move.namespace)

        def listening() -> str:
            wanted = read_local_volume(api, move.destination.volume) if move.destination.volume else None
            if wanted and wanted.claim and wanted.claim.name != own_names.destination_claim(move.name):
                raise UsageError(f"{wanted.name} was taken by {wanted.claim} meanwhile")
            # The scheduler would put off a pod whose claim names a volume and is not yet bound.
            return (
                f"{wanted.name} is not bound"
                if wanted and not self._bound_destination()
                else self._copying.start_receiver()
            )

        self._rebinding.wait(listening)
        if not (volume := self._bound_destination()):
            raise UsageError("the destination's claim was deleted meanwhile")
        destination = replace(move.destination, volume=volume.name, uid=volume.uid, policy=volume.policy)
        self.save(phase=Phase.COPYING, destination=destination)

    def _copy_while_running(self) -> None:
        move, rebinding = self.move, self._rebinding
        self._original_claim()
        if move.first_copy:
            self._say(f"Copying {move.source.volume} to {move.destination.volume}, while the workload runs.")
            self._say(f"First copy: {self._copying.copy(last=False)}.")
        self._wait_until_it_may_stop()
        self._check_source()
        self._check_destination()
        if not move.retaining:  # An operator may have changed the policy since the plan was made.
            self.save(retaining=True, source=replace(move.source, policy=rebinding.read(move.source.volume).policy))
        # The agent has to answer now, since later the workload would be down while the move waited for it.
        for end in move.source, move.destination:
            rebinding.set_policy(end.volume, "Retain")
        rebinding.wait(lambda: "".join(awaited_stamp(rebinding.read(name)) for name in rebinding.volumes))
        replica = replica_of(move.name, self._session.api.items(STATEFUL_SETS, move.namespace))
        self.save(
            phase=Phase.STOPPING,
            claim=carried_over(self._original_claim()),
            stopped=self._session.api.clock.now().isoformat(),
            awaited=bool(self._workload_pods() or (replica and replica.wanted)),
        )

    def _stop_and_copy(self) -> None:
        move, rebinding = self.move, self._rebinding
        if any(pod.node and pod.controller and not pod.deleting for pod in self._workload_pods()):
            self._wait_until_it_may_stop()  # The move may have been interrupted for a long time since it last asked.
        self._say("Stopping the workload, for the last copy.")
        self._copying.discard("first")
        rebinding.replace_claim(manifests.claim_on_destination(move))
        rebinding.admit_replica(move.name)  # Its new pod stays Pending for now.
        rebinding.hand_over(move.source.volume, own_names.source_claim(move.name))
        self._check_source()  # Copying from an empty mount point would empty the destination too.
        self._say(f"Last copy: {self._copying.copy(last=True)}.")
        self._check_source()
        self._check_destination()
        self.save(phase=Phase.VERIFIED)

    def _let_go_of_destination(self) -> None:
        self._rebinding.set_policy(self.move.destination.volume, "Retain")
        self._copying.stop("receive")
        self._delete_claim(own_names.destination_claim(self.move.name))
        # The move may have been interrupted for a long time. The copy is verified, so the source no longer matters.
        self._check_destination()
        self.save(phase=Phase.SWITCHING)

    def _switch(self) -> None:
        move, rebinding = self.move, self._rebinding
        rebinding.replace_claim(manifests.claim_on_destination(move))  # This acts only if someone deleted the claim.
        rebinding.hand_over(move.destination.volume, move.name)
        rebinding.admit_replica(move.name)
        self._say(f"{self._claim} is bound to {move.destination.volume} on {move.destination.node}.")
        self.save(phase=Phase.STARTING)

    def _await_workload(self) -> None:
        def ready() -> str:
            if not (pods := self._workload_pods()):
                return f"no pod uses {self._claim}"
            down = [f"{pod.name} is not Ready{pod.problem and ': '}{pod.problem}" for pod in pods if not pod.ready]
            return "; ".join(down)

        if self.move.awaited:
            try:
                self._rebinding.wait(ready)
            except UsageError as error:
                raise _Paused(
                    f"{error}. The source is kept; run this again to wait, or with --keep-source to end the move"
                ) from None
            stop = self._session.api.clock.now() - datetime.fromisoformat(self.move.stopped)
            self._say(f"The workload is Ready. It was stopped for {stop.total_seconds():.1f}s.")
        self.save(phase=Phase.FINISHING, keep_source=self.move.keep_source or not self.move.awaited)

    def _finish(self) -> None:
        move, rebinding = self.move, self._rebinding
        source, destination = move.source, move.destination
        self._copying.discard("last")
        self._copying.discard_key()
        if (arrived := rebinding.find(destination.volume)) and arrived.phase == "Bound":
            # Data that was retained stays so, whatever its new class says.
            rebinding.set_policy(arrived.name, "Retain" if source.policy == "Retain" else destination.policy)
        left = rebinding.find(source.volume)
        if arrived and arrived.health:
            self._session.terminal.warn(f"Warning: {arrived.name} is {arrived.health}, so the source is kept")
        if left and not left.released:
            is_spare = arrived and arrived.phase == "Bound" and not arrived.health and not move.keep_source
            rebinding.set_policy(source.volume, source.policy if is_spare else "Retain")
        left = rebinding.find(source.volume)
        self._delete_claim(own_names.source_claim(move.name))
        self._delete_record()
        wipe = self._session.kubectl("localpv", "release", source.volume, "--wipe")
        fate = f"is released, and will be wiped. If its class has wipeAfter, this frees it sooner: {wipe}"
        if left and left.policy == "Retain":
            fate = f"keeps its data; to give that up, run: {wipe}"
        self._say(f"Moved {self._claim} to {destination.volume}. The source {source.volume} {fate}")

    def _undo(self) -> None:
        move, rebinding = self.move, self._rebinding
        source = move.source
        self._pause_without_source()
        is_orphaned = not move.stopped and (
            not self._find_original_claim() or is_being_deleted(self._session.api, move.namespace)
        )
        if is_orphaned and self._source_is_whole():  # The move's own pod may be all that still keeps the claim.
            rebinding.set_policy(source.volume, "Retain")
            self._session.terminal.warn(f"Warning: {self._claim} was deleted, so {source.volume} is retained")
        self._copying.discard("first", "last", "receive")
        if move.stopped:
            rebinding.replace_claim(manifests.claim_on_source(move))
        self._delete_claim(own_names.source_claim(move.name))
        if move.stopped:
            rebinding.hand_over(source.volume, move.name)
            rebinding.admit_replica(move.name)
        volume = rebinding.find(source.volume)
        if move.retaining and not is_orphaned and volume and not volume.released:
            rebinding.set_policy(source.volume, source.policy)
        is_spare = not move.keep_copy and volume and not volume.health and self._source_is_whole()
        (self._wipe_destination if is_spare or not move.destination.uid else self._keep_destination)()
        self._delete_claim(own_names.destination_claim(move.name))
        self._copying.discard_key()
        self._delete_record()
        self._say(f"The move is undone, and {self._claim} is on {source.volume}.")

    def _source_problem(self) -> str:
        """Why a workload that has been stopped would not find its data on the source."""
        name = self.move.source.volume
        if not self.move.stopped:
            return ""
        if not (volume := self._rebinding.find(name)) or volume.deleting:
            return f"{name} was deleted"
        return "" if volume.health.code in (*SOURCE_HEALTH, Health.UNKNOWN) else f"{name} is {volume.health}"

    def _pause_without_source(self, cause: str = "") -> None:
        if not (problem := self._source_problem()):
            return
        again = self._session.kubectl("localpv", "move", f"pvc/{self.move.name}", "-n", self.move.namespace)
        way_out = f"Run this again once that is mended, or take the unverified copy with {again} --use-copy"
        if self.move.phase is Phase.VERIFIED:
            way_out = f"The copy is verified, so go on with {again}"
        raise _Paused(f"{cause}the move is not undone, because {problem}. {way_out}")

    def _source_is_whole(self) -> bool:
        return (volume := self._rebinding.find(self.move.source.volume)) is not None and not may_be_partly_wiped(volume)

    def _wipe_destination(self) -> None:
        """What was copied is wiped at once, so that the volume is free for the next try."""
        if (volume := self._destination()) and volume.published and not volume.held:
            rebinding = replace(self._rebinding, volumes={volume.name: volume.uid})
            # A destination that was never found empty may have someone's data, so it keeps its own reclaim policy.
            policy = "Delete" if self.move.destination.uid else volume.policy
            rebinding.set_policy(
                volume.name, policy, {names.WIPE_NOW: volume.claim_uid if policy == "Delete" else None}
            )

    def _keep_destination(self) -> None:
        """It may have the best copy that is left, or someone else's data."""
        if (volume := self._destination()) and not may_be_partly_wiped(volume):
            rebinding = replace(self._rebinding, volumes={volume.name: volume.uid})
            rebinding.set_policy(volume.name, "Retain", {names.WIPE_NOW: None})
            wipe = self._session.kubectl("localpv", "release", volume.name, "--wipe")
            self._session.terminal.warn(
                f"Warning: {volume.name} is left retained, with the data that it has; to give that up, run {wipe}"
            )

    def _destination(self) -> PersistentVolume | None:
        return self._bound_destination() or self._rebinding.find(self.move.destination.volume)

    def _bound_destination(self) -> PersistentVolume | None:
        """The PV that the temporary claim has."""
        api = self._session.api
        claim = read_claim(api, ClaimRef(self.move.namespace, own_names.destination_claim(self.move.name)))
        volume = read_local_volume(api, claim.volume) if claim and claim.phase == "Bound" else None
        return volume if claim and volume and volume.claim_uid == claim.uid else None

    def _find_original_claim(self) -> Json | None:
        document = read_claim_document(self._session.api, self._claim)
        claim = Claim.decode(document) if document else None
        return document if claim and claim.uid == self.move.claim_uid and not claim.deleting else None

    def _original_claim(self) -> Json:
        if not (document := self._find_original_claim()):
            restore = self._session.kubectl("localpv", "restore", f"pv/{self.move.source.volume}")
            raise UsageError(f"something else has deleted the claim; to bring it back, run {restore}")
        return document

    def _workload_pods(self) -> list[Pod]:
        documents = self._session.api.items(PODS, self.move.namespace, {"labelSelector": f"!{own_names.MOVE}"})
        return [pod for pod in map(Pod.decode, documents) if self.move.name in pod.claims and not pod.finished]

    def _wait_until_it_may_stop(self) -> None:
        try:
            self._rebinding.wait(self._against_stopping)
        except UsageError as error:
            raise _Paused(f"{error}. The workload is on its source; run this again to go on, or with --abort") from None

    def _against_stopping(self) -> str:
        """The first copy may have taken hours, so the plan's checks are made again."""
        pods = self._workload_pods()
        if bare := [pod.name for pod in pods if not pod.controller]:
            return f"nothing would make the pod {bare[0]} again; delete it yourself"
        down = read_workload(self._session.api, self._claim).replicas_down
        if down and not self.move.force and any(pod.ready for pod in pods):
            return f"not every other replica is Ready ({listing(down)})"
        for pod in pods:
            for other in set(pod.claims) - {self.move.name}:
                if (claim := read_claim(self._session.api, ClaimRef(self.move.namespace, other))) and claim.deleting:
                    return f"the claim {claim} was deleted, and its data would go with the pod {pod.name}"
            if not evict(self._session.api, self.move.namespace, pod, dry_run=True):
                return f"a disruption budget does not let {pod.name} go"
        return ""

    def _check_source(self) -> None:
        self._check(self.move.source.volume, SOURCE_HEALTH)

    def _check_destination(self) -> None:
        self._check(self.move.destination.volume, ("", Health.UNKNOWN))

    def _check(self, name: str, allowed: Collection[str]) -> None:
        """If a disk is missing or swapped, the pods have copied from or to whatever else is at its path."""
        if (volume := self._rebinding.read(name)).health.code not in allowed:
            raise UsageError(f"{name} is {volume.health}")
        if volume.deleting:
            raise UsageError(f"something else has deleted {name}")

    def _delete_claim(self, name: str) -> None:
        claim = read_claim(self._session.api, ClaimRef(self.move.namespace, name))
        if claim and not claim.deleting:
            with suppress(NotFound):
                self._session.api.delete(CLAIMS, name, claim.namespace, uid=claim.uid)

    def _delete_record(self) -> None:
        """First it lets the temporary claims go, since the next move of this claim needs their names."""
        api, move = self._session.api, self.move
        temporary = own_names.source_claim(move.name), own_names.destination_claim(move.name)

        def gone() -> str:
            return next(
                (f"the claim {name} is still there" for name in temporary if api.get(CLAIMS, name, move.namespace)), ""
            )

        with suppress(UsageError):  # A pod on a node that is down keeps its claim, and that holds up nothing else.
            self._session.wait(gone, _TIDYING_PATIENCE)
        api.delete(CONFIG_MAPS, own_names.move_record(move.name), move.namespace, uid=move.uid)
