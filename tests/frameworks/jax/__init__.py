"""JAX and Flax."""
