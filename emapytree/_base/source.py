"""One saved file, read a part at a time from several threads."""

import io
import os
import threading
import weakref
from pathlib import Path
from typing import Any

# How many handles, of all files together, stay open between reads. On macOS a process has 256.
_KEPT = threading.Semaphore(100)


class Source:
    """Raises if the file is no longer as it was at first, when its header said where everything lies."""

    def __init__(self, path: Path, status: os.stat_result) -> None:
        self.path, self.size, self._time = path, status.st_size, status.st_mtime_ns
        self._idle: list[io.FileIO] = []
        self._kept: set[io.FileIO] = set()
        weakref.finalize(self, _close, self._kept)

    def read_into(self, buffer: Any, offset: int) -> None:
        try:
            file = self._idle.pop()
        except IndexError:
            file = io.FileIO(self.path)
            if _KEPT.acquire(blocking=False):
                self._kept.add(file)
        try:
            file.seek(offset)
            left = memoryview(buffer).cast("B")
            while left and (count := file.readinto(left)):
                left = left[count:]
            status = os.fstat(file.fileno())
        finally:
            self._idle.append(file) if file in self._kept else file.close()
        if left or (status.st_size, status.st_mtime_ns) != (self.size, self._time):
            raise OSError(f"{self.path} changed while it was being read. Try again once it is complete.")


def _close(files: set[io.FileIO]) -> None:
    for file in files:
        file.close()
        _KEPT.release()
