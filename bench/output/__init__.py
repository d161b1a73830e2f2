"""Results as tables and as a chart."""
