"""Ciel tools that read and write files in a tenant's workspace."""
