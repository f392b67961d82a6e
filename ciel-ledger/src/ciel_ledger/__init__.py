"""Stored runs, approvals and an audit trail for Ciel."""
