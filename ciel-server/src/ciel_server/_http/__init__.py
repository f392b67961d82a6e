"""What every route needs of HTTP: callers, guards, limits, input and output."""
