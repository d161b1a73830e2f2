"""What the core needs from array libraries. It reaches them only through `_plugins`."""
