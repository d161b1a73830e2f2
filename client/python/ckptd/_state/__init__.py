"""A state as a tree of named tensors. It knows no run and no daemon."""
