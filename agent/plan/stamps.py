"""The stamp in a PV's `last-claim` annotation, which reads `<claim UID>[/<serial>][/Retain]`.

A restored etcd can bring back a claim that had the volume before. Its UID alone would then repeat an old stamp, and an
operator's edit from that time would pass for a new one. The serial number keeps the two stamps apart.
"""

import re

from common.contract import names
from common.contract.volume import PersistentVolume

_RETAIN = "/Retain"
_SERIAL = re.compile(r"/([0-9]{1,9})(/|$)")


def stamp_for(claim_uid: str, policy: str, serial: int) -> str:
    return claim_uid + (f"/{serial}" if serial else "") + (_RETAIN if policy == "Retain" else "")


def stamp_on(pv: PersistentVolume) -> str:
    """`kubectl apply` of a manifest from before the first stamp leaves the stamp, but brings `unstamped` back."""
    return "" if names.UNSTAMPED in pv.annotations else pv.annotations.get(names.LAST_CLAIM, "")


def claim_in(stamp: str) -> str:
    return stamp.partition("/")[0]


def says_retain(stamp: str) -> bool:
    return stamp.endswith(_RETAIN)


def without_policy(stamp: str) -> str:
    return stamp.removesuffix(_RETAIN)


def _serial_in(stamp: str) -> int:
    return int(found[1]) if (found := _SERIAL.search(stamp)) else 0


def least_serial(pv: PersistentVolume) -> int:
    """The lowest serial number that this PV's next stamp may have. A hand-over uses up the one that it has."""
    stamp = stamp_on(pv)
    handed_on = stamp and claim_in(stamp) != pv.claim_uid
    return _serial_in(stamp) + (1 if handed_on else 0)


def stamped_as_retained(pv: PersistentVolume) -> bool:
    """Whether the PV had the policy Retain under its present claim when it was last stamped."""
    stamp = stamp_on(pv)
    return bool(pv.claim_uid) and stamp == stamp_for(pv.claim_uid, "Retain", _serial_in(stamp))
