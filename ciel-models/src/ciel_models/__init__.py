"""Model providers for Ciel."""
