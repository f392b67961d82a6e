"""Sandboxes for commands, and Ciel toolsets that run isolated."""
