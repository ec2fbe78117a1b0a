"""What an average consists of: the accumulators, the rule of each, the counters, and their format in a checkpoint.

This is the state that lasts. The plan and the view are derived from it, and can be dropped and made again at any time.

- `store.py` has the averages, in one slot for each distinct leaf, and matches them to the live tree. Read it first.
- `rules.py` finds the rule that the user gave a leaf, and `defaults.py` the rule of a leaf that was given none.
- `homes.py` recognises a layer that has moved to another path, so that it keeps its averages.
- `supplied.py` is a store made of the user's own tensors, for `ema_pytree=`.
- `clock.py` counts steps and updates, and `lag.py` works out how old the averaged weights are.
- `checkpoint.py` turns a store and its clock into a flat dict of tensors, and checks such a dict before it is loaded.
- `roles.py` keeps ranks that hold different weights, such as pipeline stages, from mixing up their checkpoints.
"""
