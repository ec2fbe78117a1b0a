"""One saved file, read a part at a time from several threads."""

import io
import os
from pathlib import Path
from typing import Any

_MOST_KEPT = 100  # On macOS a process may have 256 files open.


class Source:
    """Raises if the file is no longer as it was at first, when its header said where everything lies."""

    def __init__(self, path: Path, status: os.stat_result, kept: set[io.FileIO]) -> None:
        """`kept` has the handles that stay open between reads, of other files too. Its owner closes them."""
        self.path, self.size, self._time = path, status.st_size, status.st_mtime_ns
        self._idle: list[io.FileIO] = []
        self._kept = kept

    def read_into(self, buffer: Any, offset: int) -> None:
        try:
            file = self._idle.pop()
        except IndexError:
            file = io.FileIO(self.path)
            if len(self._kept) < _MOST_KEPT:
                self._kept.add(file)
        try:
            file.seek(offset)
            left = memoryview(buffer).cast("B")
            while left and (count := file.readinto(left)):
                left = left[count:]
            status = os.fstat(file.fileno())
        finally:
            if file in self._kept:
                self._idle.append(file)
            else:
                file.close()
        if left or (status.st_size, status.st_mtime_ns) != (self.size, self._time):
            raise OSError(f"{self.path} changed while it was being read. Try again once it is complete.")


def close_all(files: set[io.FileIO]) -> None:
    for file in files:
        file.close()
