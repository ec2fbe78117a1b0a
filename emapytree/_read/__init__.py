"""The three ways to get the average out: a model that stays current, a swap, and a copy.

The view is the model that stays current, `ema.ema_model`.

- `view_base.py` lists all that the engine asks of a view. Read it first, and then `view.py`, which answers.
- The view has three kinds of leaves. A link stands on an average or on a shared live tensor (`link.py` is one, and
  `links.py` all of them). `buffers.py` copies the non-persistent buffers, and `snapshots.py` the immutable leaves.
- `compiled.py` hands the view to torch.compile, and `intercept.py` lets it notice calls such as `train()`.

A swap writes the average into the live tree for a while.

- `targets.py` has the leaves as places to write, for `copy_to` as well.
- `swap.py` backs them up and restores them, with `restoring.py` for a leaf that was cast, moved or replaced.

`export.py` makes the copies: `weights()` and `export()`.

The rest serve more than one of these.

- `clone.py` copies modules onto other leaves. `closures.py` then points their hooks and patched methods at the copy,
  with `stand_ins.py` for a trainer on the way, and `aliases.py` for a view of a weight.
- `protection.py` is copy on write, for memory that may be read but must not be written.
- `modes.py` handles layers that merge or cache when their mode changes. `quirks.py` knows particular libraries.
- `casts.py` tells a cast from an edit, and `sample.py` notices that a model was given other weights.
- `randomness.py` keeps an evaluation from using up the random numbers of training.
"""
