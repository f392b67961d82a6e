"""The guard against prompt injection: which calls may run without asking a person."""
