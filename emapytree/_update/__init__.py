"""Getting an update done. The engine decides when and by what rate, and this folder does the rest.

In the order in which an update meets them:

- `hooks.py` notices an optimizer's step, if the average is attached to one.
- `plan.py` pairs the live leaves with their averages, as one pass of the kernels. Start reading here.
- `guard/` confirms cheaply that the tree is still what the plan was made for.
- `pattern.py` recognises, where it is not, a tree that only has new leaves of the same form.
- `whole.py` runs the pass and counts the step, both or neither.
- `runners.py` decides where the pass runs: at once, or in the background.

`notices.py` has the warnings that are given along the way.
"""
