"""A state as a tree of named tensors. It knows no run, no daemon and no framework."""
