"""`Flag`: how a kernel tells that it has left an element out, without a wait for its device."""

from typing import Any

import torch
from torch import Tensor

from .._base.torch_private import inference_mode

# A download costs about as much as a small update, so only one update in so many starts one.
UPDATES_PER_DOWNLOAD = 16


class Flag:
    """One word of a device's memory, and the last news of it that has reached the host.

    A kernel raises the flag by writing the place of a pair, plus one, into `word`. Whatever carries that number to the
    host sets the word back to 0.
    """

    def __init__(self, device: torch.device) -> None:
        with inference_mode(False):
            self.word = torch.zeros(1, dtype=torch.int32, device=device)
            self._pinned = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=self.word.is_cuda)
        # The host reads its own word at each update, and between training steps a call of torch would be slow.
        self._on_host = self.word.numpy().data if self.word.is_cpu else None
        self._number = 0  # What has reached the host and has not been taken.
        self._updates = 0
        self._download: Any = None  # The CUDA event after which `_pinned` has the word.

    def take(self, wait: bool) -> int | None:
        """The place that a kernel has written since the last call. Without `wait`, a device's comes late."""
        if self._on_host is None:
            self._hear_from_device(wait)
        elif self._on_host[0]:
            self._receive(self._on_host[0])
        if not self._number:
            return None
        place = self._number - 1
        self._number = 0
        return place

    def _hear_from_device(self, wait: bool) -> None:
        if self._download is not None and (wait or self._download.query()):
            if wait:
                self._download.synchronize()
            self._number = self._number or int(self._pinned.item())
            self._download = None
        if wait and not self.word.is_meta:
            self._receive(int(self.word.item()))

    def read_with(self, answers: Tensor) -> list[int]:
        """`answers.tolist()`. That waits for the device, so the word comes along for nothing."""
        *values, number = torch.cat([answers.int(), self.word]).tolist()
        self._receive(number)
        return values

    def send(self) -> None:
        """End an update on a CUDA device. Now and then, this starts a download of the word on the update's stream."""
        self._updates += 1
        if self._updates >= UPDATES_PER_DOWNLOAD and self._download is None:
            self._pinned.copy_(self.word, non_blocking=True)
            self._download = torch.cuda.current_stream(self.word.device).record_event()
            self.word.zero_()
            self._updates = 0

    def _receive(self, number: int) -> None:
        if number:
            self._number = number
            self.word.zero_()
