"""Ids of runs and calls."""

import os


def new_id() -> str:
    return os.urandom(16).hex()
