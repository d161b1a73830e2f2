"""torch's tensors and objects."""
