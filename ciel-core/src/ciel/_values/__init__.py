"""Frozen values, and functions over them. Nothing here does I/O."""
