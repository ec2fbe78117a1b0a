"""What an average consists of: a store and a clock. All else is derived from these two, and can be made again.

- `store.py` has the averages, in one slot for each distinct leaf. Read it first.
- `fitting.py` makes the store that suits a tree, from the store so far. It asks `rules.py` for the rule that the user
  gave a leaf, `defaults.py` for the rule of any other, and `moves.py` for the average that a leaf has had until now.
- `clock.py` counts steps and updates, and `lag.py` judges the age of the averaged weights.
- `checkpoint.py` turns a store and its clock into a flat dict of tensors, and checks such a dict before it is loaded.
- `roles.py` keeps ranks that hold different weights, such as pipeline stages, from mixing up their checkpoints.
"""
