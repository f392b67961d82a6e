"""The ways to confine a process, and what they share."""
