"""Which average each leaf of a changed tree has had so far. Usually it is the one under the same path.

After an insertion into an `nn.Sequential`, "1.weight" is called "2.weight". Its average must go with it, and the new
layer at "1" must not inherit that average.
"""

from .._tree.walk import Walk, owner_prefix
from . import defaults
from .store import Slot, Store


def predecessors(store: Store, walk: Walk) -> dict[str, Slot]:
    """By path, the slot that has averaged a leaf until now: there, or before its layer was moved or pruned."""
    old_prefixes = _moved_modules(store, walk)
    vacated = set(old_prefixes.values())
    found = {}
    for path in walk.leaves:
        prefix = owner_prefix(path)
        if prefix in vacated and prefix not in old_prefixes:
            continue  # This is a new layer, in the place of one that has moved.
        earlier = old_prefixes.get(prefix, prefix) + path.removeprefix(prefix)
        # torch's pruning renames "weight" to "weight_orig", and making it permanent renames it back.
        if earlier not in store.by_path and defaults.is_pruned(path, walk.leaves):
            earlier = earlier.removesuffix("_orig")
        elif earlier not in store.by_path and defaults.is_pruned(f"{earlier}_orig", store.by_path):
            earlier += "_orig"
        if earlier in store.by_path:
            found[path] = store.by_path[earlier]
    return found


def lost(store: Store, walk: Walk) -> list[str]:
    """The paths of the averages that a store for this tree would drop, because their leaves have gone or shrunk."""
    kept = set()
    for path, slot in predecessors(store, walk).items():
        # A sharded leaf shows its full shape, where its spec has the shard's. It is never resized.
        shape = slot.spec.shape if slot.spec.sharding else getattr(walk.leaves[path], "shape", ())
        if fits_inside(slot.spec.shape, shape):
            kept.add(slot)
    return [slot.paths[0] for slot in store.slots if slot.rule == "average" and slot not in kept]


def fits_inside(inner: tuple[int, ...], outer: tuple[int, ...]) -> bool:
    return len(inner) == len(outer) and all(size <= room for size, room in zip(inner, outer))


def _moved_modules(store: Store, walk: Walk) -> dict[str, str]:
    """By the new prefix of each module that has left one place for another, its old prefix."""
    before = {prefix: reference() for prefix, reference in store.modules.items()}
    now = dict(walk.modules)
    left_from = {id(module): prefix for prefix, module in before.items() if now.get(prefix) is not module}
    old_prefixes = {}
    for prefix, module in now.items():
        if before.get(prefix) is not module and id(module) in left_from:
            old_prefixes[prefix] = left_from[id(module)]
    return old_prefixes
