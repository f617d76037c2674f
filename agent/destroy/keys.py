"""The keys of an encrypted volume. It is wiped by destroying them, which takes the same time at any size.

It has two key slots, for the node's key and the recovery key. Each is only ever replaced with the other's key in hand.
"""

import fcntl
import mmap
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from agent.cluster.recovery_key import NoRecoveryKey
from agent.host import luks, mappings
from agent.host.contents import DIRECT, is_zero_at, signature_places
from agent.host.identify import open_volume, opened
from agent.host.luks import LOCAL_SLOT, RECOVERY_SLOT
from agent.model.marks import as_mark
from agent.model.volume import MIB, NotAVolume, Volume
from agent.model.wipe import Refused, WipeError
from agent.pools.record import LUKS_HEADER, MAPPER, Slice

KEY_SIZE = 64
SECTOR = 512
_BLKSSZGET = 0x1268
_FORMAT = ("--cipher=aes-xts-plain64", "--key-size=512", "--luks2-keyslots-size=512k", *luks.DERIVATION)
ReadRecoveryKey = Callable[[bool], bytes]  # its argument says whether to create the key if there is none


@contextmanager
def mapping_of(name: str, uuid: str, flags: int) -> Iterator[tuple[int, Volume]]:
    """Opens one of the agent's mappings, and makes sure of it on that very descriptor."""
    try:
        with open_volume(f"{MAPPER}/{name}", flags | DIRECT) as (descriptor, volume):
            if volume.marks != (as_mark(f"dm:{uuid}"),):
                raise Refused(f"{MAPPER}/{name} is not the volume that the agent made; see lsblk on the node")
            yield descriptor, volume
    except NotAVolume as error:
        raise Refused(f"{MAPPER}/{name}: {error}") from None


def the_logical_volume(volume: Slice, mode: int) -> AbstractContextManager[tuple[int, Volume]]:
    return mapping_of(volume.logical_name, volume.logical_uuid, mode | os.O_EXCL)


def is_closed(volume: Slice) -> bool:
    return mappings.find(volume.name) is None


def replace_key(state_dir: Path, volume: Slice, keep_queues: bool) -> None:
    """Leaves it open, with a new key and blank ends. It can start again from wherever a crash left it."""
    _close(volume)
    header_size = _destroy_header(volume)
    write_key(key := luks.key_file(state_dir, volume))
    place = (f"--uuid={volume.luks_uuid}", f"--offset={header_size // SECTOR}")
    # On a drive with 4 KiB physical sectors, cryptsetup would choose those, and 512-byte direct I/O would fail.
    luks.cryptsetup("luksFormat", key, volume, *_FORMAT, *place, f"--sector-size={_logical_sector_size(volume)}")
    luks.unlock(state_dir, volume, keep_queues)
    with mapping_of(volume.name, volume.uuid, os.O_RDWR | os.O_EXCL) as (descriptor, fresh):
        zero_places(descriptor, signature_places(fresh.size))  # the rest reads as noise


def destroy_key(state_dir: Path, volume: Slice) -> None:
    """For a volume that is about to be removed."""
    _close(volume)
    _destroy_header(volume)
    if (file := luks.key_file(state_dir, volume)).exists():
        write_key(file)
        file.unlink()


def _close(volume: Slice) -> None:
    if mapping := mappings.find(volume.name):
        if mapping.uuid != volume.uuid:
            raise Refused(f"{mapping.node} is not the volume that the agent made; see lsblk on the node")
        mappings.remove(mapping)
    mappings.mend_node(volume.name, None)


def _destroy_header(volume: Slice) -> int:
    """The header has the only copies of the data's key, under the node's key and the recovery key. Returns its size."""
    with the_logical_volume(volume, os.O_RDWR) as (descriptor, logical):
        # A volume that was made on demand may be short of its recorded size, if it was released as it began to grow.
        if (size := LUKS_HEADER if volume.order else logical.size - volume.size) < LUKS_HEADER:
            raise WipeError(f"{volume.logical_name} has been made smaller; give it back its size with lvextend")
        zero_places(descriptor, [(0, MIB)])
    return size


def _logical_sector_size(volume: Slice) -> int:
    with the_logical_volume(volume, os.O_RDONLY) as (descriptor, _):
        return int.from_bytes(fcntl.ioctl(descriptor, _BLKSSZGET, bytes(4)), sys.byteorder)


def destroy_key_files(state_dir: Path, group: str) -> None:
    for file in luks.key_files(state_dir, group):
        write_key(file)
        file.unlink()


def write_key(file: Path) -> None:
    """Over the old key's own blocks, which also works when the state folder's disk is full."""
    file.parent.mkdir(mode=0o700, exist_ok=True)
    with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as key:
        key.write(os.urandom(KEY_SIZE))
        key.truncate()
        key.flush()
        os.fsync(key.fileno())
    for folder in (file.parent, file.parent.parent):
        with opened(str(folder), os.O_RDONLY | os.O_DIRECTORY) as descriptor:
            os.fsync(descriptor)


def mend_local_key(state_dir: Path, volume: Slice, read_recovery_key: ReadRecoveryKey) -> str:
    """Makes a new key file if the volume's own is lost or wrong.

    Returns why it still would not open, with the way out.
    """
    try:
        problem = _mend_key_file(luks.key_file(state_dir, volume), volume, read_recovery_key)
    except luks.DamagedHeader as error:
        return f"{error}; if you have a backup of that header, restore it with cryptsetup luksHeaderRestore"
    return problem and f"{problem}; restore that file from a backup"


def _mend_key_file(file: Path, volume: Slice, read_recovery_key: ReadRecoveryKey) -> str:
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
            write_key(file)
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


def zero_places(descriptor: int, places: Iterable[tuple[int, int]]) -> None:
    """Each is an offset and a length of up to a MiB. They are read back, and are durable when this returns."""
    for offset, length in places:
        with mmap.mmap(-1, length) as zeroes:
            os.pwrite(descriptor, zeroes, offset)
        if not is_zero_at(descriptor, offset, length):
            raise WipeError("the device does not read back the zeroes that were written; replace the disk")
    os.fsync(descriptor)
