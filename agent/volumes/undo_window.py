"""The time between a claim's release and its wipe, in which an operator can bring the claim back: `wipeAfter`.

The window is counted in the node's uptime, because the time of day can jump. The time while the node is off therefore
does not count, and the deadline on the PV moves by that much.
"""

import math
from dataclasses import replace
from datetime import datetime, timedelta

from agent.volumes.facts import VolumeFacts
from agent.volumes.record import Record, Window, Wiping
from agent.volumes.tokens import UNKNOWN_DATA
from common.contract import names
from common.contract.volume import ClaimRef

SAVE_EVERY = 300.0  # seconds; a reboot makes a window longer by at most this, besides the time that it takes
TOLERANCE = timedelta(seconds=5)  # the deadline on the PV is corrected if the time of day has moved by more


def open_window(facts: VolumeFacts, record: Record, claim: ClaimRef) -> Window | None:
    """The window to record for this claim's release, or None if its wipe is due."""
    snapshot = facts.snapshot
    if isinstance(record.state, Wiping) or replace(claim, uid="") == UNKNOWN_DATA:
        return None
    if facts.pv and facts.pv.annotations.get(names.WIPE_NOW) == claim.uid:
        return None
    window = record.window or Window(left=facts.settings.wipe_after)
    if (left := seconds_left(facts, window)) <= 0:
        return None
    due = (snapshot.now + timedelta(seconds=math.ceil(left) + 1)).replace(microsecond=0)
    if window.due and abs(datetime.fromisoformat(window.due) - due) <= TOLERANCE:
        if window.boot_id == snapshot.boot_id and window.left - left < SAVE_EVERY:
            return window
        due = datetime.fromisoformat(window.due)
    return Window(left=left, boot_id=snapshot.boot_id, uptime=snapshot.uptime, due=f"{due:%Y-%m-%dT%H:%M:%SZ}")


def seconds_left(facts: VolumeFacts, window: Window) -> float:
    same_boot = window.due and window.boot_id == facts.snapshot.boot_id
    return window.left - max(facts.snapshot.uptime - window.uptime, 0) if same_boot else window.left
