"""Brings the ledger's records up to date with every state of the node's PVs that was seen since the last pass."""

import posixpath
from dataclasses import replace

from agent.ledger.history import History
from agent.volumes import tokens, transitions
from agent.volumes.disputes import is_bound_again
from agent.volumes.eligibility import is_gone_from_its_pool
from agent.volumes.facts import Snapshot
from agent.volumes.pairing import ownership
from agent.volumes.record import Clean, Contents, Offered, Origin, PvRecord, Record, Used, WipeDue, Wiping
from agent.volumes.tokens import Verdict
from common.contract import names
from common.contract.stamp import stamp_on
from common.contract.volume import ClaimRef, PersistentVolume
from common.runtime.frozen import frozen


def catch_up(snapshot: Snapshot) -> History:
    """Returns the history with the PVs' changes applied.

    A change that needs a check, or is from the past, is left to disputes.py. Here it only marks the token as spent.
    """
    is_ours, nonce = ownership(snapshot), snapshot.nonce
    places = {(entry.host_path, entry.volume.identity) for entry in snapshot.entries if entry.volume}
    ledger = _Records(dict(snapshot.history.volumes), dict(snapshot.history.pvs))
    history = replace(snapshot.history, volumes=ledger.volumes, pvs=ledger.pvs)
    snapshot = replace(snapshot, history=history)

    for pv, deleted in snapshot.pv_changes:
        was_never_seen = deleted and pv.claim_uid and snapshot.identity_of(pv) not in ledger.volumes
        if is_ours(pv) and (ledger.recognise(pv) or (was_never_seen and ledger.adopt(pv))):
            identity = ledger.pvs[pv.uid].identity
            if ledger.take_in(pv, nonce, may_add_volume=bool(was_never_seen)) and deleted:
                ledger.volumes[identity] = transitions.pv_deleted(
                    ledger.volumes[identity], pv, (pv.path, identity) in places
                )
            if deleted and is_gone_from_its_pool(pv, snapshot) and (pv.path, identity) not in places:
                ledger.volumes.pop(identity, None)

    for pv in snapshot.pvs:
        if is_ours(pv):
            identity = (ledger.recognise(pv) or ledger.adopt(pv)).identity
            # If the volume has no record and is not at the PV's path, only this PV shows who used it, so add a record.
            ledger.take_in(pv, nonce, may_add_volume=(pv.path, identity) not in places)

    ledger.forget_pvs_that_are_gone(snapshot)
    _distrust_wipes_after_absence(snapshot, ledger.volumes, places)
    _free_unwritten_replacements(snapshot, ledger.volumes, places)
    ledger.forget_empty_originals()
    _forget_absent(snapshot, ledger.volumes)
    return history


@frozen
class _Records:
    volumes: dict[str, Record]
    pvs: dict[str, PvRecord]

    def recognise(self, pv: PersistentVolume) -> PvRecord | None:
        """Returns the PV's record, if any. A new PV's record is keyed by its stamp, and moves to its UID here."""
        if (record := self.pvs.get(pv.uid)) is None and (record := self._created_as(pv)):
            self.pvs[pv.uid] = self.pvs.pop(record.stamp)
            if (volume := self.volumes.get(record.identity)) and (volume.pv_name, volume.pv_uid) == (pv.name, ""):
                self.volumes[record.identity] = replace(volume, pv_uid=pv.uid)
        if record and not record.name:  # it is from an earlier format of the ledger
            migrated = tokens.with_annotations(record, pv) if record.policy else tokens.adopted(pv, record.identity)
            record = self.pvs[pv.uid] = migrated
        return record

    def _created_as(self, pv: PersistentVolume) -> PvRecord | None:
        if stamp := stamp_on(pv):
            return self.pvs.get(stamp)
        named = (pv.name, pv.annotations.get(names.DISK))  # a webhook may have removed the stamp
        return next(
            (each for key, each in self.pvs.items() if key == each.stamp and (each.name, each.identity) == named), None
        )

    def adopt(self, pv: PersistentVolume) -> PvRecord:
        """Makes a record for an unknown PV. It may come from a backup, so a known volume's record is not tied to it."""
        record = self.pvs[pv.uid] = tokens.adopted(pv, pv.annotations.get(names.DISK, ""))
        if volume := self.volumes.get(record.identity):
            record = self.pvs[pv.uid] = replace(record, spent=True)
            # A restored Retain calls off the wipe here, so that it also counts while the disk is away.
            is_given_up = isinstance(volume.state, WipeDue | Wiping) and not is_bound_again(volume, pv)
            if is_given_up and pv.policy == "Retain" and pv.claim == volume.claim:
                volume = volume.become(Used(claim=pv.claim, retained=True))
            self.volumes[record.identity] = replace(volume, pv_uid="") if volume.pv_uid == pv.uid else volume
        return record

    def take_in(self, pv: PersistentVolume, nonce: str, may_add_volume: bool) -> bool:
        """Applies this state of the PV to its record. Returns whether it was applied to the volume's record too."""
        if pv.version < self.pvs[pv.uid].version:
            return False  # this view is stale, or etcd was restored
        was_free = self.pvs[pv.uid].claim is None
        record = self.pvs[pv.uid] = tokens.observed(self.pvs[pv.uid], pv, nonce)
        if not record.identity:
            return False
        if was_free and record.claim and record.claim.uid:
            self._note_second_tenant(record.identity, pv.uid, record.claim)
        if tokens.weigh(record, pv) is not Verdict.AGREES:
            self._end_wipe(record.identity, pv)
            return False
        if pv.policy == "Retain":
            self._retain_original(record.original, pv)
        volume = self.volumes.get(record.identity)
        if volume and not (volume.is_used or volume.pv_uid) and volume.holds is Contents.KEPT and pv.phase == "Bound":
            # A restored PVC can write to it again, and what it writes was not handed on.
            volume = self.volumes[record.identity] = volume.become(Used())
        follows_this_pv = volume and volume.pv_uid == pv.uid and not is_bound_again(volume, pv)
        if not (follows_this_pv or (volume is None and may_add_volume)):
            return False
        self.volumes[record.identity] = transitions.follow(volume, pv, bool(record.held))
        return True

    def _note_second_tenant(self, identity: str, pv_uid: str, claim: ClaimRef) -> None:
        """A PVC can bind a free PV just after another PV has taken its volume. The other's claim stays the last."""
        volume = self.volumes.get(identity)
        if volume and volume.is_used and volume.pv_uid != pv_uid and volume.claims and claim not in volume.claims:
            self.volumes[identity] = replace(volume, claims=(claim, *volume.claims))

    def _end_wipe(self, identity: str, pv: PersistentVolume) -> None:
        """The data no longer counts as given up, even if the PV goes before its change has been judged."""
        volume = self.volumes.get(identity)
        if volume and volume.pv_uid == pv.uid and isinstance(volume.state, Wiping):
            self.volumes[identity] = volume.become(Used(claim=volume.claim))

    def _retain_original(self, identity: str, pv: PersistentVolume) -> None:
        """An etcd restore can point the PV back at its original volume, so the Retain counts for that volume too.

        Once the original has a PV of its own, that PV decides.
        """
        original = self.volumes.get(identity)
        if not (original and isinstance(original.state, Used) and original.claim == pv.claim):
            return
        if original.pv_uid == pv.uid or original.pv_uid not in self.pvs:
            self.volumes[identity] = original.become(Used(claim=pv.claim, retained=True))

    def forget_empty_originals(self) -> None:
        """A PV that went on naming its original volume after that was wiped would keep its drive from being erased."""
        for key, record in self.pvs.items():
            original = self.volumes.get(record.original)
            if original and not original.is_used and original.origin in (Origin.BLANK, Origin.WIPED):
                self.pvs[key] = replace(record, original="")

    def forget_pvs_that_are_gone(self, snapshot: Snapshot) -> None:
        """Keeps the record of a PV that was never seen while its volume awaits it, since the create may succeed."""
        existing = {pv.uid for pv in snapshot.pvs}
        present = {entry.volume.identity for entry in snapshot.entries if entry.volume}
        for key, record in list(self.pvs.items()):
            volume = self.volumes.get(record.identity)
            is_awaited = (volume.pv_name, volume.pv_uid) == (record.name, "") if volume else record.identity in present
            if key not in existing and not (key == record.stamp and is_awaited):
                del self.pvs[key]


def _distrust_wipes_after_absence(snapshot: Snapshot, known: dict[str, Record], places: set[tuple[str, str]]) -> None:
    """A wiped volume that left its path, or whose node rebooted, may have been used on another node meanwhile.

    It loses the origin WIPED, so that the agent searches for other nodes' PVs before the next wipe.
    """
    slow_paths = {entry.host_path for entry in snapshot.entries if entry.pending}
    rebooted = snapshot.boot_id != snapshot.history.boot_id
    for identity, record in known.items():
        if record.origin is Origin.WIPED and (rebooted or (record.path, identity) not in places):
            unsure = record.path in slow_paths or posixpath.dirname(record.path) in snapshot.unlisted_folders
            known[identity] = record if unsure and not rebooted else replace(record, origin=Origin.BLANK)


def _free_unwritten_replacements(snapshot: Snapshot, known: dict[str, Record], places: set[tuple[str, str]]) -> None:
    """Frees an unwritten replacement whose PV now has another volume, if a new sample shows it as it was.

    Its claim may have written to it just before it left the PV's path. It therefore counts as used while it is absent.
    """
    if not (unwritten := {identity: record for identity, record in known.items() if record.is_unwritten_replacement}):
        return
    sound = (entry.volume for entry in snapshot.entries if entry.volume and not (entry.pending or entry.fault))
    samples = {volume.identity: snapshot.samples.get(volume.marks) for volume in sound}
    in_place = {pv.uid: named for pv in snapshot.pvs if (pv.path, named := snapshot.identity_of(pv)) in places}
    for identity, record in unwritten.items():
        if (
            not (record.sample and (sample := samples.get(identity)))
            or in_place.get(record.pv_uid, identity) == identity
        ):
            continue
        if sample.shows_write_since(record.sample):
            known[identity] = replace(record, sample=None)
        else:
            free = replace(record.become(Clean()), claims=(), pv_name="", pv_uid="")
            known[identity] = replace(free, origin=Origin.UNKNOWN)


def _forget_absent(snapshot: Snapshot, known: dict[str, Record]) -> None:
    """Drops or downgrades the records of free volumes that are absent, so that they are checked if they return."""
    present = {entry.volume.identity for entry in snapshot.entries if entry.volume}
    slow_paths = {entry.host_path for entry in snapshot.entries if entry.pending}
    existing_pvs = {pv.uid for pv in snapshot.pvs}
    withdrawn_pvs = {pv.uid for pv in snapshot.pvs if pv.deleting and pv.unclaimed}  # a finalizer may keep one for long
    for identity, record in list(known.items()):
        is_clean = isinstance(record.state, Clean) and record.pv_uid not in existing_pvs
        if identity in present or not (is_clean or (record.pv_uid in withdrawn_pvs and record.holds is Contents.KEPT)):
            continue
        if record.path in slow_paths or posixpath.dirname(record.path) in snapshot.unlisted_folders:
            continue
        if record.claims or record.holds is Contents.KEPT:  # it was handed on with its data, and nobody took it
            known[identity] = replace(record.become(Used()), pv_uid="")
        elif record.sample and record.sample.counter:  # the sample tells what a wipe left from new data
            known[identity] = record if record.origin is Origin.UNKNOWN else replace(record, origin=Origin.UNKNOWN)
        elif record.retain:
            known[identity] = record.become(Offered(retain=True))
        else:
            del known[identity]
