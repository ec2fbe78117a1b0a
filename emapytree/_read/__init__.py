"""The three ways of reading an average: a swap, a copy and the view.

- `view.py` says what a view is. `built.py` is the one that the library builds, and `supplied.py` the user's own tree.
    - From the view to the store: `edits.py` finds what was assigned, `casts.py` tells a cast from a write, `marks.py`
      notices loaded weights, and `refusals.py` stops what would spoil the average.
    - From the live tree to the view: `attributes.py` with `contents.py`, `buffers.py` and `rewritten.py` keep the rest
      current.
- `swap.py` puts the average into the live tree for a while. `destinations.py` has that tree as a place to write to.
- `export.py` makes copies: a flat dict, or a whole model.

They have two problems in common.

- A model must be copied around other leaves: `clone.py`, with `closures.py` and `aliases.py` for what `deepcopy` gets
  wrong.
- Some layers merge or cache their weights: `modes.py` switches them, and `patches.py` steps in ahead of a merge or a
  load. Only `quirks.py` knows the names that particular libraries use.
"""
