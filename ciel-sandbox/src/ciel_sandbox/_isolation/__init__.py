"""The host's side of an isolated toolset. It trusts nothing that a worker sends."""
