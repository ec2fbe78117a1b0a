"""Foundations that know nothing of trees or averages. They import nothing from the rest of the package.

No file here needs to be read before it is met.

- `errors.py` has the wording that messages share, and `arguments.py` the checks of what users pass.
- `memory.py` says where a tensor's elements lie, and `copies.py` copies whole lists of tensors.
- `grouping.py` sorts things into lists, and `randomness.py` keeps the random state across an evaluation.
- `files.py` reads and writes safetensors files, and `mean.py` takes the weighted mean of what was read from several.
- `interrupts.py` finishes a write that Ctrl-C would leave half done.
- `torch_private.py` has torch's private names, and `graphs.py` deals with calls from inside a recorded graph.
"""
