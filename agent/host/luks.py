"""The keys and the mapping of an encrypted volume. A key is only ever handed to cryptsetup as the path of a file."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agent.host import tools
from agent.host.contents import DIRECT, read_at
from agent.host.identify import opened
from agent.host.sysfs import attribute, block_number
from agent.model.volume import MIB
from agent.model.wipe import WipeError
from agent.pools.record import MAPPER, Slice

LOCAL_SLOT, RECOVERY_SLOT = 0, 1  # the header has room for no more
ITERATIONS = 1000  # a slow derivation only protects a key that can be guessed
DERIVATION = ("--pbkdf=pbkdf2", f"--pbkdf-force-iterations={ITERATIONS}")
# cryptsetup's exit statuses. The first also stands for a damaged header and for an I/O error, and names neither.
_FAILED, _WRONG_KEY = 1, 2
_WITHOUT_QUEUES = ("--perf-no_read_workqueue", "--perf-no_write_workqueue")
_STABLE_FIXES = ((5, 15, 169), (6, 1, 79), (6, 6, 18), (6, 7, 6))


class UnreadableHeader(WipeError):
    """The drive failed a read, so nothing is known about the keys."""


class DamagedHeader(WipeError):
    """The header reads, but cryptsetup does not take it for one."""


def key_file(state_dir: Path, volume: Slice) -> Path:
    return state_dir / "keys" / f"{volume.group}-slice{volume.number}"


def key_files(state_dir: Path, group: str) -> list[Path]:
    return list(state_dir.glob(f"keys/{group}-slice*"))


def key_version(state_dir: Path, volume: Slice) -> tuple[int, ...]:
    """This changes with the key file, and is empty if there is none."""
    try:
        status = key_file(state_dir, volume).stat()
    except OSError:
        return ()
    return status.st_ino, status.st_ctime_ns, status.st_size


@contextmanager
def in_memory(key: bytes) -> Iterator[Path]:
    """A file that has the key, and is on no disk."""
    with open(os.memfd_create("key"), "wb", buffering=0) as file:
        file.write(key)
        yield Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")


def cryptsetup(command: str, key: Path, volume: Slice, *arguments: str) -> None:
    options = ("--batch-mode", "--disable-locks", "--type=luks2", f"--key-file={key}")
    tools.run("cryptsetup", command, *options, f"{MAPPER}/{volume.logical_name}", *arguments)


def unlock(state_dir: Path, volume: Slice, keep_queues: bool) -> None:
    """Discards pass, since flash slows down without them. They show which parts are in use, and nothing more.

    dm-crypt's queues sort requests for a hard disk. On flash they only cost context switches, so they are left out.
    """
    kernel = os.uname()
    bypass = not keep_queues and _is_on_flash(volume) and can_bypass_queues(kernel.release, kernel.version)
    options = ("--allow-discards", *(_WITHOUT_QUEUES if bypass else ()))
    cryptsetup("open", key_file(state_dir, volume), volume, volume.name, *options)


def can_bypass_queues(release: str, version: str) -> bool:
    """Whether a kernel, as uname describes it, is safe without dm-crypt's queues.

    Linux 5.9 added that mode, and it decrypted in tasklets, which can corrupt memory (CVE-2024-26718), until 6.8.
    Debian gives its patch level only in the version. A kernel that gives it nowhere counts as unfixed.
    """
    found = [tuple(map(int, each)) for each in re.findall(r"(\d+)\.(\d+)\.(\d+)", f"{release} {version}")]
    newest = max((each for each in found if each[:2] == found[0][:2]), default=())
    return newest >= (6, 8) or any(newest[:2] == fixed[:2] and newest >= fixed for fixed in _STABLE_FIXES)


def _is_on_flash(volume: Slice) -> bool:
    """The kernel calls a logical volume rotational if any drive below it is."""
    number = block_number(f"{MAPPER}/{volume.logical_name}")
    return attribute(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}", "queue/rotational") == "0"


def resize(state_dir: Path, volume: Slice) -> None:
    """The mapping then fills its logical volume. With LUKS2, that needs the key."""
    options = ("--batch-mode", "--disable-locks", f"--key-file={key_file(state_dir, volume)}")
    tools.run("cryptsetup", "resize", *options, volume.name)


def refusal(key: Path, volume: Slice) -> str:
    """What cryptsetup says if that key is the wrong one. Any other trouble is raised."""
    try:
        cryptsetup("open", key, volume, "--test-passphrase")
    except tools.ToolFailed as error:
        if error.status == _WRONG_KEY or (error.status == _FAILED and not key.stat().st_size):
            return str(error)
        if error.status == _FAILED:
            _read_header(f"{MAPPER}/{volume.logical_name}")
            key_slots(volume)  # this raises DamagedHeader, if that is the cause
        raise
    return ""


def key_slots(volume: Slice) -> dict[int, bool]:
    """The slots in use, each with whether it is such as the agent makes."""
    node = f"{MAPPER}/{volume.logical_name}"
    try:
        header = json.loads(tools.run("cryptsetup", "luksDump", "--disable-locks", "--dump-json-metadata", node))
    except tools.ToolFailed as error:
        if error.status != _FAILED:
            raise
        _read_header(node)
        raise DamagedHeader(f"its LUKS header on {node} is damaged ({error})") from None
    return {int(number): slot["kdf"].get("iterations") == ITERATIONS for number, slot in header["keyslots"].items()}


def _read_header(node: str) -> None:
    with opened(node, os.O_RDONLY | DIRECT) as descriptor:
        try:
            read_at(descriptor, 0, MIB)
        except OSError as error:
            problem = f"its LUKS header cannot be read ({error.strerror})"
            raise UnreadableHeader(f"{problem}; check the drive, and the kernel's log on the node") from None
