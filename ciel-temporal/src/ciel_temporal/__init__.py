"""Ciel runs as Temporal workflows."""
