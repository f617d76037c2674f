"""The key and the mapping of an encrypted volume. A key is only ever handed to cryptsetup as the path of its file."""

from pathlib import Path

from agent.host import tools
from agent.model.group import MAPPER, Slice

WRONG_KEY_OR_HEADER = (1, 2)  # cryptsetup's exit statuses


def key_file(state_dir: Path, volume: Slice) -> Path:
    return state_dir / "keys" / f"{volume.group}-slice{volume.number}"


def key_files(state_dir: Path, group: str) -> list[Path]:
    return list(state_dir.glob(f"keys/{group}-slice*"))


def cryptsetup(command: str, state_dir: Path, volume: Slice, *arguments: str) -> None:
    options = ("--batch-mode", "--disable-locks", "--type=luks2", f"--key-file={key_file(state_dir, volume)}")
    tools.run("cryptsetup", command, *options, f"{MAPPER}/{volume.logical_name}", *arguments)


def unlock(state_dir: Path, volume: Slice) -> None:
    """Discards pass, since flash slows down without them. They show which parts are in use, and nothing more."""
    cryptsetup("open", state_dir, volume, volume.name, "--allow-discards")
