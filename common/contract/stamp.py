"""A PV's stamp: its annotation `last-claim`, which reads `<claim UID>/<token>[/Retain]`.

The agent writes it, and replaces the token each time that it accepts a change to the PV's claimRef or reclaim policy.
"""

from common.contract import names
from common.contract.volume import PersistentVolume

RETAIN = "/Retain"  # The PV had a claim, and that policy.


def stamp_on(pv: PersistentVolume) -> str:
    return pv.annotations.get(names.LAST_CLAIM, "")


def claim_in(stamp: str) -> str:
    """The UID of the last claim that the PV had, if any."""
    return stamp.partition("/")[0]


def without_token(stamp: str) -> str:
    return claim_in(stamp) + (RETAIN if stamp.endswith(RETAIN) else "")
