"""From a stored tree to values: matching, planning the reads, and reading."""
