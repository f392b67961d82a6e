"""A Ciel tool that runs commands in a sandbox."""
