"""The five built-in tools of Ciel."""
