"""Modules, whole or without their frozen base."""
