"""One saved file, read a part at a time from several threads."""

import io
import os
from pathlib import Path
from typing import Any


class Source:
    """Raises if the file is no longer as it was at first, when its header said where everything lies."""

    def __init__(self, path: Path, status: os.stat_result) -> None:
        self.path, self.size, self._time = path, status.st_size, status.st_mtime_ns
        self._idle: list[io.FileIO] = []
        self._keeps_below = 0

    def keep_open(self) -> None:
        """Until `close`. What is read meanwhile can be trusted only after a `check`."""
        # A descriptor's number tells how many are in use, and half are left to the process.
        self._keeps_below = (os.sysconf("SC_OPEN_MAX") if os.name == "posix" else 512) // 2

    def close(self) -> None:
        self._keeps_below = 0
        while self._idle:
            self._idle.pop().close()

    def check(self) -> None:
        for file in self._idle:
            self._check(file)

    def _check(self, file: io.FileIO, is_whole: bool = True) -> None:
        status = os.fstat(file.fileno())
        if not is_whole or (status.st_size, status.st_mtime_ns) != (self.size, self._time):
            raise OSError(f"{self.path} changed while it was being read. Try again once it is complete.")

    def read_into(self, buffer: Any, offset: int) -> None:
        try:
            self._read(memoryview(buffer).cast("B"), offset)
        except OSError as error:
            if error.errno is None:  # One of ours.
                raise
            raise OSError(f"Could not read {self.path}: {error.strerror}. Check the file, and try again.") from error

    def _read(self, left: memoryview, offset: int) -> None:
        try:
            file = self._idle.pop()
        except IndexError:
            file = io.FileIO(self.path)
        is_kept = file.fileno() < self._keeps_below
        try:
            file.seek(offset)
            while left and (count := file.readinto(left)):
                left = left[count:]
            if left or not is_kept:
                self._check(file, not left)
        finally:
            if is_kept:
                self._idle.append(file)
            else:
                file.close()
