"""Average into the given folder, where no file may be as large as the result."""

import resource
import sys

import pytest
import torch

from emapytree.checkpoints import average

resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21))
for name in ("mean.pt", "mean.safetensors", "mean"):
    with pytest.raises(OSError, match=r"Could not write.*File too large"):
        average([{"w": torch.ones(2**21)}] * 2, out=f"{sys.argv[1]}/{name}")
