"""Wiping an encrypted volume by destroying its key, which takes the same time at any size."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from agent.destroy.places import zero_places
from agent.host import luks, mappings
from agent.host.contents import DIRECT, signature_places
from agent.host.identify import open_volume, opened
from agent.model.group import MAPPER, Slice
from agent.model.marks import as_mark
from agent.model.volume import MIB, NotAVolume, Volume
from agent.model.wipe import Refused, WipeError

LEVEL = "key-destroyed"
KEY_SIZE = 64
SECTOR = 512
_FORMAT = ("--cipher=aes-xts-plain64", "--key-size=512", "--luks2-keyslots-size=512k", *luks.DERIVATION)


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
    return volume.name not in mappings.read_mappings()


def replace_key(state_dir: Path, volume: Slice) -> None:
    """Leaves it open, with a new key and blank ends. It can start again from wherever a crash left it."""
    found = mappings.read_mappings()
    if mapping := found.get(volume.name):
        if mapping.uuid != volume.uuid:
            raise Refused(f"{mapping.node} is not the volume that the agent made; see lsblk on the node")
        mappings.remove(mapping)
    mappings.mend_node(volume.name, None)
    header_size = _destroy_header(volume)
    write_key(key := luks.key_file(state_dir, volume))
    place = (f"--uuid={volume.luks_uuid}", f"--offset={header_size // SECTOR}")
    luks.cryptsetup("luksFormat", key, volume, *_FORMAT, *place)
    luks.unlock(state_dir, volume)
    with mapping_of(volume.name, volume.uuid, os.O_RDWR | os.O_EXCL) as (descriptor, fresh):
        zero_places(descriptor, signature_places(fresh.size))  # the rest reads as noise


def _destroy_header(volume: Slice) -> int:
    """The header has the only copies of the data's key, under the node's key and the recovery key. Returns its size."""
    with the_logical_volume(volume, os.O_RDWR) as (descriptor, logical):
        if (size := logical.size - volume.size) < MIB:
            raise WipeError(f"{volume.logical_name} has been made smaller; give it back its size with lvextend")
        zero_places(descriptor, [(0, MIB)])
    return size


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
