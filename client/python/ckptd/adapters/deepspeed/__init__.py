"""A DeepSpeed engine as an item of a state. There is nothing to import."""
