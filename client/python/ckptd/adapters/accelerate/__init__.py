"""An Accelerator as an item of a state. There is nothing to import."""
