"""Compares ckptd with the other ways to checkpoint PyTorch state. Run it with `./run bench`."""
