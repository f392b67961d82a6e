"""A toolbox as the native tools of other agent frameworks."""
