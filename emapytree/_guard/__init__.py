"""The cheap check that a tree is still what it was, which is what makes raw pointers safe."""
