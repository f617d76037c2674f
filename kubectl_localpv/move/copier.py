"""The program in the pods of a move. The plugin sends it along in the move's Secret, so it imports nothing of ours.

`receive` runs at the destination for the whole move. It is stunnel, which starts `answer` for each connection.
`send` runs at the source, once for each copy, and has rsync reach the receiver through `connect`. Only a peer that has
the move's key can connect. A connection carries either one request, as a line of JSON, or rsync's own protocol for the
arguments that the last request gave.
"""

import hashlib
import json
import os
import re
import socket
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

PORT = 8730
VOLUME = "/volume"  # This is a folder for a filesystem, and a device for a raw volume.
SECRET = "/move"
NOT_EMPTY, UNREACHABLE = 3, 4  # These are exit statuses. Any other failure exits with 1.

_SELF = [sys.executable, f"{SECRET}/copier.py"]
_CLIENT_SETTINGS, _RSYNC_ARGUMENTS, _FLUSH_ERRORS = "/tmp/client.conf", "/tmp/rsync.json", "/tmp/flush.errors"
_FLUSH_EVERY = 0.5
# With only a pre-shared-key cipher on offer, each side has to prove that it has the key.
_TLS = f"""
PSKsecrets = {SECRET}/key
sslVersion = TLSv1.2
ciphers = PSK-AES128-GCM-SHA256
socket = l:SO_KEEPALIVE=yes
socket = r:SO_KEEPALIVE=yes
TIMEOUTconnect = 5
TIMEOUTbusy = 86400
TIMEOUTidle = 604800
"""
_FILES = [
    *("--archive", "--hard-links", "--acls", "--xattrs", "--sparse", "--numeric-ids", "--delete-before"),
    "--super",  # Without this, rsync silently leaves out the owners that it may not set.
    "--modify-window=-1",  # This compares times to the nanosecond.
    *("--filter=-x system.*", "--filter=-x security.selinux"),  # ACLs go by --acls, and the kubelet sets the label.
]
_PROGRESS = re.compile(r"\s*[\d,.]+\s+(\d+)%")
_VANISHED, _PARTIAL = 24, 23  # These are exit statuses of rsync.
_CHANGED_MEANWHILE = re.compile(r"\[sender\].*\((2|61)\)$|failed verification|has vanished")
_READ_ONLY_FILE = re.compile(r"\[receiver\] open .*\(13\)$")


class Failure(Exception):
    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def receive(expect_empty: bool) -> None:
    if expect_empty and (found := _contents()):
        raise Failure(f"the destination is not empty: it has {found}", NOT_EMPTY)
    service = f"[move]\naccept = {':::' if ':' in os.environ['POD_IP'] else ''}{PORT}\nexec = {_SELF[0]}\n"
    service += f"execArgs = {' '.join(_SELF)} answer\n"
    Path("/tmp/server.conf").write_text(f"foreground = yes\nsyslog = no\ndebug = warning\n{_TLS}{service}")
    os.execvp("stunnel4", ["stunnel4", "/tmp/server.conf"])


def _contents() -> str:
    """A free PV can have data that an operator has handed on, and the copy would destroy that."""
    if _is_device():
        probe = subprocess.run(["blkid", "--probe", VOLUME], capture_output=True, text=True)
        return probe.stdout.strip() if probe.returncode == 0 else ""
    return ", ".join([name for name in os.listdir(VOLUME) if name != "lost+found"][:3])


def answer() -> None:
    with socket.socket(fileno=os.dup(0)) as connection:
        first_byte = connection.recv(1, socket.MSG_PEEK)
    if not first_byte:
        return
    if first_byte != b"[":
        _serve_rsync()
    request, *arguments = json.loads(sys.stdin.buffer.readline())
    try:
        if request == "rsync":
            Path(_RSYNC_ARGUMENTS).write_text(json.dumps(arguments))
        if request == "flush":
            _flush()
        reply = {"result": _digest(int(arguments[0])) if request == "digest" else str(_capacity())}
    except (OSError, Failure) as error:
        reply = {"error": str(error)}
    print(json.dumps(reply), flush=True)


def _serve_rsync() -> NoReturn:
    """The drive writes while more data arrives, which leaves little for the flush at the end."""
    with subprocess.Popen(["rsync", *json.loads(Path(_RSYNC_ARGUMENTS).read_text())]) as rsync:
        while True:
            with suppress(subprocess.TimeoutExpired):
                sys.exit(rsync.wait(_FLUSH_EVERY))
            with suppress(Failure):  # The sender hears of it when it asks for the last flush.
                _flush()


def _flush() -> None:
    """The kernel reports a failed write only once, so that is noted for every later flush."""
    with open(_FLUSH_ERRORS, "a+", errors="replace") as errors:
        status = subprocess.run(["sync", *([] if _is_device() else ["-f"]), VOLUME], stderr=errors).returncode
        errors.seek(0)
        if (told := errors.read()) or status:
            raise Failure(told or f"sync exited with {status}")


def connect(command: Sequence[str]) -> None:
    """Stands in for ssh, so that rsync runs its other half in the receiver."""
    _ask(*command)
    os.execvp("stunnel4", ["stunnel4", _CLIENT_SETTINGS])


def _ask(*request: str) -> str:
    with subprocess.Popen(["stunnel4", _CLIENT_SETTINGS], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as tunnel:
        assert tunnel.stdin and tunnel.stdout
        try:
            os.write(tunnel.stdin.fileno(), json.dumps(request).encode() + b"\n")
            reply = json.loads(tunnel.stdout.readline())
        except (BrokenPipeError, ValueError):
            raise Failure("the destination's pod does not answer", UNREACHABLE) from None
    if "error" in reply:
        raise Failure(f"at the destination: {reply['error']}")
    return str(reply["result"])


def send(copy: str, address: str, patience: float) -> str:
    """`copy` is "first", "last", or "only" for a last copy that had no first. Returns what was achieved."""
    # rsync waits for its tunnel to exit, so the tunnel must not wait for rsync once the receiver has hung up.
    client = f"syslog = no\nclient = yes\nconnect = {address}:{PORT}\nTIMEOUTclose = 0\n"
    Path(_CLIENT_SETTINGS).write_text(client + _TLS)
    room = _reach(patience)
    if copy != "last" and (needed := _needed(room)) > room:
        raise Failure(f"the destination is too small: the data takes {needed >> 20}Mi, and it holds {room >> 20}Mi")
    began = time.monotonic()
    (_copy_device if _is_device() else _copy_files)(copy)
    return f"{'copied' if copy == 'first' else 'copied and verified'} in {time.monotonic() - began:.2f}s"


def _reach(patience: float) -> int:
    """The destination's capacity. A network policy may take a moment to learn of a new pod."""
    deadline = time.monotonic() + patience
    while True:
        try:
            return int(_ask("capacity"))
        except Failure as failure:
            if failure.status != UNREACHABLE or time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def _needed(room: int) -> int:
    usage = 0 if _is_device() else (info := os.statvfs(VOLUME)).f_frsize * (info.f_blocks - info.f_bfree)
    if usage > room:  # The volume may be only one folder of its filesystem.
        counted = subprocess.run(["du", "-sx", "--block-size=1", VOLUME], capture_output=True, text=True).stdout
        return int(counted.split()[0])
    return _capacity() if _is_device() else usage


def _copy_device(copy: str) -> None:
    method = "--no-whole-file" if copy == "last" else "--whole-file"
    if not (length := _capacity()):  # A drive that has died can show this size, and a copy of nothing would verify.
        raise Failure("the source device has the size 0")
    with open(VOLUME, "rb") as device:
        os.posix_fadvise(device.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    _rsync("copying", ["--copy-devices", "--write-devices", "--ignore-times", method, VOLUME, f"peer:{VOLUME}"])
    _ask("flush")
    if copy != "first":
        print("verifying", flush=True)
        with ThreadPoolExecutor() as pool:
            theirs = pool.submit(_ask, "digest", str(length))
            if _digest(length) != theirs.result():
                raise Failure("the copy's checksum differs from the source's")


def _copy_files(copy: str) -> None:
    options, paths = [*_FILES, *_lost_and_found()], [f"{VOLUME}/", f"peer:{VOLUME}/"]
    if os.getuid() not in (0, os.stat(VOLUME).st_uid):
        # The top folder is someone else's, so its owner and times cannot be set. Only what is in it is copied.
        _rsync("", ["--dirs", "--delete", "--force", "--existing", "--ignore-existing", *_lost_and_found(), *paths])
        Path("/tmp/names").write_bytes(b"".join(b"/" + name + b"\0" for name in os.listdir(os.fsencode(VOLUME))))
        options += ["--recursive", "--from0", "--files-from=/tmp/names"]
    if copy == "first":
        _rsync("copying", [*options, "--whole-file", *paths], tolerated=_CHANGED_MEANWHILE)
        _ask("flush")  # This is done now, so that it does not lengthen the workload's stop.
        return
    # A file is updated in place, since a nearly full volume has no room for a second copy of a large one.
    _rsync("copying", [*options, "--inplace", *paths], tolerated=_READ_ONLY_FILE)
    if _differences([*options, *paths]):
        # A file can change and keep its size and time, as with a write through a memory map.
        _rsync("copying what still differs", [*options, "--checksum", *paths])
        if left := _differences([*options, *paths]):
            raise Failure(f"these files could not be reproduced: {'; '.join(left[:5])}")


def _lost_and_found() -> list[str]:
    """Each filesystem has its own, which is copied only if fsck has put something there."""
    folder = f"{VOLUME}/lost+found"
    has_files = os.path.isdir(folder) and os.access(folder, os.R_OK) and os.listdir(folder)
    return [] if has_files else ["--exclude=/lost+found/"]


def _differences(arguments: Sequence[str]) -> list[str]:
    """Reads every file on both sides, and compares the checksums and all metadata."""
    _ask("flush")
    print("verifying", flush=True)
    return _rsync("", ["--dry-run", "--checksum", "--itemize-changes", *arguments])


def _rsync(activity: str, arguments: Sequence[str], tolerated: re.Pattern[str] | None = None) -> list[str]:
    """Prints the activity with its percentage. With no activity, it returns the first lines of rsync's output."""
    command = ["rsync", f"--rsh={' '.join(_SELF)} connect", *(["--info=progress2"] if activity else []), *arguments]
    lines: list[str] = []
    shown = ""
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, errors="replace") as rsync:
            for line in rsync.stdout or ():
                if activity and (progress := _PROGRESS.match(line)) and progress[1] != shown:
                    print(f"{activity} {(shown := progress[1])}%", flush=True)
                elif not activity and line.strip() and len(lines) < 5:
                    lines.append(line.strip())
        errors.seek(0)
        problems = [line.strip() for line in errors if not line.startswith(("rsync error:", "rsync warning:"))]
    if tolerated and rsync.returncode in (_VANISHED, _PARTIAL) and problems:
        problems = [line for line in problems if not tolerated.search(line)]
        if not problems:
            return lines
    if rsync.returncode:
        cause = "the destination is too small: " if any("No space left" in line for line in problems) else ""
        raise Failure(f"{cause}{'; '.join(problems[:3]) or f'rsync exited with {rsync.returncode}'}")
    return lines


def _is_device() -> bool:
    return stat.S_ISBLK(os.stat(VOLUME).st_mode)


def _capacity() -> int:
    if not _is_device():
        return (info := os.statvfs(VOLUME)).f_frsize * info.f_blocks
    with open(VOLUME, "rb") as device:
        return device.seek(0, os.SEEK_END)


def _digest(length: int) -> str:
    """Of the device's first bytes, as the drive has them and not as the kernel has cached them."""
    digest = hashlib.sha256()
    with open(VOLUME, "rb", buffering=0) as device:
        os.posix_fadvise(device.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while length:
            if not (chunk := device.read(min(length, 1 << 20))):
                raise Failure("the device ends before all of it was read")
            digest.update(chunk)
            length -= len(chunk)
    return digest.hexdigest()


def main(arguments: Sequence[str]) -> int:
    """The pod's termination message tells the plugin the outcome."""
    status, outcome = 0, ""
    try:
        match arguments:
            case ["receive", *flags]:
                receive("--expect-empty" in flags)
            case ["answer"]:
                answer()
                return 0
            case ["connect", _host, *command]:
                connect(command)
            case ["send", copy, address, patience]:
                outcome = send(copy, address, float(patience))
            case _:
                raise Failure(f"unknown arguments: {arguments}")
    except (Failure, OSError) as error:
        status, outcome = error.status if isinstance(error, Failure) else 1, str(error)
    Path("/dev/termination-log").write_text(outcome[:2000], errors="replace")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
