"""Tensors: dense, sharded, sparse, quantized and of subclasses."""
