"""Code that imports a framework. Nothing here is imported until that framework is in use."""
