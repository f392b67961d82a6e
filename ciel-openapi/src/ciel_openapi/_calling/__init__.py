"""From the arguments of a call to a request, and from the response to a result."""
