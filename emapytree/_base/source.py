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
        """Until `close`. A descriptor's number tells how many are in use, and half are left to the process."""
        self._keeps_below = (os.sysconf("SC_OPEN_MAX") if os.name == "posix" else 512) // 2

    def close(self) -> None:
        self._keeps_below = 0
        while self._idle:
            self._idle.pop().close()

    def read_into(self, buffer: Any, offset: int) -> None:
        try:
            is_sound = self._read(memoryview(buffer).cast("B"), offset)
        except OSError as error:
            raise OSError(f"Could not read {self.path}: {error.strerror}. Check the file, and try again.") from error
        if not is_sound:
            raise OSError(f"{self.path} changed while it was being read. Try again once it is complete.")

    def _read(self, left: memoryview, offset: int) -> bool:
        try:
            file = self._idle.pop()
        except IndexError:
            file = io.FileIO(self.path)
        try:
            file.seek(offset)
            while left and (count := file.readinto(left)):
                left = left[count:]
            status = os.fstat(file.fileno())
            return not left and (status.st_size, status.st_mtime_ns) == (self.size, self._time)
        finally:
            if file.fileno() < self._keeps_below:
                self._idle.append(file)
            else:
                file.close()
