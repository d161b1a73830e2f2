"""Tests with several ranks, each started by torchrun."""
