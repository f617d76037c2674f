"""All that the ledger stores. To change it or any record in it, add a step in migrations.py."""

from collections.abc import Iterable, Mapping
from dataclasses import field

from agent.drives.record import DriveRecord
from agent.model.marks import KnownVolumes, as_mark
from agent.pools.record import Group
from agent.volumes.record import PvRecord, Record
from common.contract import names
from common.contract.volume import PersistentVolume
from common.runtime.frozen import frozen

FORMAT = 3


@frozen(kw_only=True)
class History:
    """All that the ledger holds."""

    format: int = FORMAT
    volumes: Mapping[str, Record] = field(default_factory=dict)  # by identity
    pvs: Mapping[str, PvRecord] = field(default_factory=dict)  # this installation's: by UID, or by stamp until seen
    pv_names: tuple[str, ...] = ()  # all of this node's PVs, since the watch misses those without the agent's label
    links: Mapping[str, str] = field(default_factory=dict)  # those that a deviceSelector made: host path to identity
    drives: Mapping[str, DriveRecord] = field(default_factory=dict)  # by the name of its LocalDrive
    groups: Mapping[str, Group] = field(default_factory=dict)  # by name
    # By host folder: the marks of each drive that is left of a broken stripe.
    survivors: Mapping[str, tuple[tuple[str, ...], ...]] = field(default_factory=dict)
    node: str = ""  # the name of the Node that the drives are named for
    installation: str = ""  # what this installation goes by on the LocalDrives that it writes
    boot_id: str = ""  # the node's, at the last pass
    searched: bool = False  # the first search of all PVs for this node's is done, or was not needed

    def unseen_pvs(self) -> dict[str, PvRecord]:
        """The records of PVs that the agent has decided to create and has not seen yet, by their volume's identity."""
        return {record.identity: record for key, record in self.pvs.items() if key == record.stamp}

    def identity_of(self, pv: PersistentVolume) -> str:
        """The identity of the PV's volume.

        The ledger comes first, because an old manifest can change the annotation.
        """
        return (record.identity if (record := self.pvs.get(pv.uid)) else "") or pv.annotations.get(names.DISK, "")

    def known_volumes(self, pvs: Iterable[PersistentVolume]) -> KnownVolumes:
        """Volumes with a PV rank first, and then volumes with data. The rank decides if two identities fit."""
        marks = {
            identity: tuple(pv.annotations.get(names.MARKS, "").split())
            for pv in sorted(pvs, key=lambda pv: not pv.claim_uid)
            if (identity := pv.annotations.get(names.DISK))
        }
        for identity, record in sorted(self.volumes.items(), key=lambda item: not item[1].is_used):
            marks[identity] = record.marks or marks.get(identity, ())
        marks |= {identity: () for identity in self.links.values() if identity not in marks}
        return KnownVolumes({identity: stored or (as_mark(identity),) for identity, stored in marks.items()})
