"""The adapters, each against its real framework."""
