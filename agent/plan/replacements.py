"""A blank volume can take the place of a bound PV's own. Until it is written to, the first may take its place back."""

from collections.abc import Iterable

from agent.model.lifecycle import History, Used
from agent.plan.facts import VolumeFacts
from common.contract import names
from common.contract.volume import PersistentVolume


def original_of(pv: PersistentVolume, history: History, pvs: Iterable[PersistentVolume]) -> str:
    """The identity of the volume that the PV is to stand for again if that comes back, or nothing."""
    if not (identity := pv.annotations.get(names.REPLACED_DISK)) or not pv.claim_uid or pv.released:
        return ""
    replacement, original = history.volumes.get(pv.annotations.get(names.DISK, "")), history.volumes.get(identity)
    if not (replacement and replacement.is_unwritten_replacement and replacement.pv_uid == pv.uid):
        return ""
    # An operator may have wiped it meanwhile, or handed it on under another PV.
    still_the_claims = original and isinstance(original.state, Used) and original.claims[-1:] == (pv.claim,)
    given_away = any(other.annotations.get(names.DISK) == identity and not other.held for other in pvs)
    return identity if still_the_claims and not given_away else ""


def may_have_its_original_back(facts: VolumeFacts, pv: PersistentVolume) -> bool:
    """Whether that volume is at the PV's path, or whatever is there has yet to answer."""
    snapshot = facts.snapshot
    original = original_of(pv, snapshot.history, snapshot.pvs)
    at_its_path = (entry for entry in snapshot.entries if entry.host_path == pv.path)
    return bool(original) and any(e.pending or (e.volume and e.volume.identity == original) for e in at_its_path)
