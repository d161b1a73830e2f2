"""NumPy's arrays and other values."""
