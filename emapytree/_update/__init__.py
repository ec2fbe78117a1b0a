"""Getting an update done: the plan, where it runs, and the optimizer hooks that start it."""
