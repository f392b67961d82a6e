"""Code mode for Ciel: the model writes a script that calls tools."""

from ciel_code._tool import toolset

__all__ = ["toolset"]
