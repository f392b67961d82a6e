"""The ciel command."""
