"""Code mode for Ciel: the model writes a script that calls tools."""

from ciel_code._settings import CodeSettings
from ciel_code._tool import toolset

__all__ = ["CodeSettings", "toolset"]

CodeSettings.__module__ = __name__  # Reprs and pickles name the public module.
