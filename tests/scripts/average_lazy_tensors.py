"""Average tensors of the lazy backend, without and with `ema_pytree=`, and print the results."""

import warnings

import pytest
import torch
import torch._lazy.ts_backend

from emapytree import EMAPytree

torch._lazy.ts_backend.init()
warnings.filterwarnings("error", "emapytree")
for supplied in (None, {key: torch.zeros(4).to("lazy") for key in "ab"}):
    tree = {"a": torch.zeros(4).to("lazy"), "b": torch.ones(4).to("lazy")}
    ema = EMAPytree(tree, supplied, schedule=0.5)
    ema.update()
    tree["a"] += 4
    ema.update()
    print([value.cpu()[0].item() for value in ema.weights().values()])
with pytest.raises(ValueError, match="shares memory"):
    EMAPytree(tree, {key: value.detach() for key, value in tree.items()})
