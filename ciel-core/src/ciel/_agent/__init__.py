"""The agent loop, and its in-process driver."""
