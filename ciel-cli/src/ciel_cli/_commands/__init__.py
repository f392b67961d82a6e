"""The commands that are always there, one topic a module."""
