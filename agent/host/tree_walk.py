"""Walks a tree of any size and depth, for the filesystem wipe.

Everything goes through descriptors, so no path grows long and no link is followed. Memory and descriptors are bounded
by the constants below, not by the number of files or the depth of the tree.
"""

import errno
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property

from agent.host.mounts import mount_id
from agent.model.wipe import Tick, WipeError

OPEN_FOLDERS = 24  # deeper than this, the way back up is through ".."
BATCH = 16384  # names read at once
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class _Folder:
    """An open folder, and how far through it we are."""

    def __init__(self, descriptor: int, depth: int) -> None:
        self.descriptor = descriptor
        self.depth = depth
        self.entered = ""  # the subfolder that the walk is in
        self.subfolders: list[str] = []
        self._closing = ExitStack()
        self._closing.callback(os.close, descriptor)
        self._entries: Iterator[os.DirEntry[str]] | None = None

    @cached_property
    def size(self) -> int:
        return max(os.fstat(self.descriptor).st_size, 1)

    def read(self) -> list[str] | None:
        """The next files, or None at the end. Folders go to `subfolders`.

        The files are in inode order, which keeps the drive's work local when they are removed.
        """
        self._entries = self._entries or self._closing.enter_context(os.scandir(self.descriptor))
        files, seen = [], 0
        for entry in itertools.islice(self._entries, BATCH):
            seen += 1
            if not entry.is_dir(follow_symlinks=False):
                files.append((entry.inode(), entry.name))
                continue
            self.subfolders.append(entry.name)
            if len(self.subfolders) >= BATCH // OPEN_FOLDERS:
                break
        return [name for _, name in sorted(files)] if seen else None

    def close(self) -> None:
        self._closing.close()


class TreeWalk:
    """Goes through a tree that its callbacks are emptying, and changes nothing itself.

    `remove_folder` raises OSError for one that is not empty yet. `open_up` is called for one that may not be entered.
    """

    def __init__(
        self,
        root: int,
        tick: Tick,
        remove_files: Callable[[int, Sequence[str]], None],
        remove_folder: Callable[[int, str], None],
        open_up: Callable[[int, str], None],
    ) -> None:
        self._root = root
        self._mount = mount_id(root)
        self._tick = tick
        self._remove_files = remove_files
        self._remove_folder = remove_folder
        self._open_up = open_up
        self._open: list[_Folder] = []  # from the top down, with gaps

    def run(self) -> None:
        at_start = self._in_use()
        try:
            self._enter(self._root, ".", 0)
            while self._open:
                self._tick(None)
                folder = self._open[-1]
                if folder.subfolders:
                    self._remove_or_enter(folder, folder.subfolders.pop())
                elif (files := folder.read()) is not None:
                    self._remove_files(folder.descriptor, files)
                    self._tick(max(0, 1 - self._in_use() / at_start))
                else:
                    self._leave(folder)
        finally:
            for folder in self._open:
                folder.close()

    def _in_use(self) -> int:
        """Inodes, or blocks where those are not counted. Neighbours on the filesystem make progress look smaller."""
        space = os.fstatvfs(self._root)
        return max(1, space.f_files - space.f_ffree or space.f_blocks - space.f_bfree)

    def _remove_or_enter(self, parent: _Folder, name: str) -> None:
        try:
            self._remove_folder(parent.descriptor, name)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            parent.entered = name
            self._enter(parent.descriptor, name, parent.depth + 1)
            if len(self._open) > OPEN_FOLDERS:
                self._close_one()

    def _close_one(self) -> None:
        """Closes the folder that is smallest beside the next one down, since it will be read again from its start.

        An ext4 folder never shrinks, so reading a large one again for each deep tree in it would be quadratic.
        """
        folder, _ = min(itertools.pairwise(self._open), key=lambda pair: pair[0].size / pair[1].size)
        self._open.remove(folder)
        folder.close()

    def _enter(self, parent: int, name: str, depth: int) -> None:
        try:
            descriptor = os.open(name, _FOLDER, dir_fd=parent)
        except PermissionError:
            self._open_up(parent, name)
            descriptor = os.open(name, _FOLDER, dir_fd=parent)
        self._open.append(_Folder(descriptor, depth))
        if mount_id(descriptor) != self._mount:
            raise mounted_inside(name)

    def _leave(self, folder: _Folder) -> None:
        self._open.pop()
        try:
            if self._open and (parent := self._open[-1]).depth == folder.depth - 1:
                self._remove_folder(parent.descriptor, parent.entered)
            elif not os.path.samestat(os.fstat(folder.descriptor), os.fstat(self._root)):
                # Its parent was closed. Read again from its start, that turns up the folder that is now empty.
                self._enter(folder.descriptor, "..", folder.depth - 1)
        finally:
            folder.close()


def mounted_inside(name: str) -> WipeError:
    return WipeError(f'"{name}" is another mount inside the volume; unmount it on the node')
