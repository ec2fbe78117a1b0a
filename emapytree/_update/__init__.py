"""One update, from the live tree to the kernels.

- `plan.py` pairs the live leaves with their averages. Read it first. `retrace.py` finds the leaves of a tree that has
  new ones at each update.
- `overlap.py` runs a pass in the background.
- `hooks.py` hears of the real steps of an optimizer.
- `notices.py` has the warnings of a run that goes on, and `stillness.py` notices a live tree that never changes.
"""
