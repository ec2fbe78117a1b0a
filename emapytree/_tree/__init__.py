"""Any nested structure as `{path: leaf}`, and any kind of leaf as a plain torch tensor.

The rest of the package sees a user's tree only through this folder. Nothing here knows of averages.

- `walk.py` finds a tree's leaves and gives each a path, such as "encoder.0.weight". Read it first.
- `containers.py` opens one container for the walk: a dict, a list, a dataclass, a registered pytree node.
- `leaves.py` says what a leaf is, refuses one that cannot be averaged, and shows NumPy and JAX arrays as tensors.
- `sharding/` finds this rank's part of a leaf under FSDP, ZeRO-3 and DTensor.
- `references.py` searches an object that is no container, so that tensors inside it are not missed in silence.

`traced.py` is the part of the walk that torch.compile can follow, for `emapytree.functional`.
"""
