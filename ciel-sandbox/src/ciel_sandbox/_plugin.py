"""The plugin `isolation`."""
