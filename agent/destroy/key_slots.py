"""Keeps the two key slots of an encrypted volume in order. Each is only ever replaced with the other's key in hand."""

from collections.abc import Callable
from pathlib import Path

from agent.cluster.recovery_key import NoRecoveryKey
from agent.destroy import keys
from agent.host import luks
from agent.host.luks import LOCAL_SLOT, RECOVERY_SLOT
from agent.model.group import Slice

ReadRecoveryKey = Callable[[bool], bytes]  # its argument says whether to create the key if there is none


def mend_local_key(state_dir: Path, volume: Slice, read_recovery_key: ReadRecoveryKey) -> str:
    """Makes a new key file if the volume's own is lost or wrong. Returns why it still has none that opens it."""
    file = luks.key_file(state_dir, volume)
    if not file.exists():
        problem = f"its key {file} is missing"
    elif refusal := luks.refusal(file, volume):
        problem = f"its key {file} does not open it ({refusal})"
    else:
        return ""
    if not (slots := luks.key_slots(volume)).get(RECOVERY_SLOT) or not slots.get(LOCAL_SLOT, True):
        return problem
    try:
        with luks.in_memory(read_recovery_key(False)) as recovery:
            if luks.refusal(recovery, volume):
                return f"{problem}, and the recovery key in this namespace's Secret is not the one that it was given"
            keys.write_key(file)
            _replace_slot(volume, LOCAL_SLOT, in_use=LOCAL_SLOT in slots, new=file, other=recovery)
    except NoRecoveryKey as error:
        return f"{problem}, and there is no recovery key ({error})"
    return ""


def add_recovery_key(state_dir: Path, volume: Slice, read_recovery_key: ReadRecoveryKey) -> str:
    """For a volume whose key file opens it. Returns why the recovery key does not."""
    slots, way_out = luks.key_slots(volume), "or set recoveryKey: false in the class's prepare"
    if slots.get(RECOVERY_SLOT) is False:
        return f"it has no room for a recovery key, since someone else has added a key to it; remove that, {way_out}"
    try:
        with luks.in_memory(read_recovery_key(True)) as recovery:
            if RECOVERY_SLOT not in slots or luks.refusal(recovery, volume):
                local = luks.key_file(state_dir, volume)
                _replace_slot(volume, RECOVERY_SLOT, in_use=RECOVERY_SLOT in slots, new=recovery, other=local)
    except NoRecoveryKey as error:
        # A slot that cannot be tested just now is no reason to take a volume off the market.
        return "" if RECOVERY_SLOT in slots else f"it has no recovery key: {error}, {way_out}"
    return ""


def remove_recovery_key(state_dir: Path, volume: Slice) -> None:
    if luks.key_slots(volume).get(RECOVERY_SLOT):
        luks.cryptsetup("luksKillSlot", luks.key_file(state_dir, volume), volume, str(RECOVERY_SLOT))


def _replace_slot(volume: Slice, slot: int, *, in_use: bool, new: Path, other: Path) -> None:
    """cryptsetup refuses to clear a slot unless the key that it is given opens another."""
    if in_use:
        luks.cryptsetup("luksKillSlot", other, volume, str(slot))
    luks.cryptsetup("luksAddKey", other, volume, str(new), f"--key-slot={slot}", *luks.DERIVATION)
