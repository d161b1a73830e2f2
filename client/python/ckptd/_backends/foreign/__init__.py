"""Arrays of other libraries, such as JAX and CuPy."""
