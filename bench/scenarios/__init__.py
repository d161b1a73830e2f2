"""What is measured, a module for each scenario or family of them."""
