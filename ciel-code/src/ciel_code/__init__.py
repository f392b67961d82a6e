"""Code mode for Ciel: the model writes a script that calls tools."""
