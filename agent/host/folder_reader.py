"""Reads a folder of any size in bounded memory."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property

BATCH = 16384  # names read at once
MOST_SUBFOLDERS = 682  # names kept for each open folder, so that a deep walk keeps no more than one batch of them


class FolderReader:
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
            if len(self.subfolders) >= MOST_SUBFOLDERS:
                break
        return [name for _, name in sorted(files)] if seen else None

    def close(self) -> None:
        self._closing.close()
