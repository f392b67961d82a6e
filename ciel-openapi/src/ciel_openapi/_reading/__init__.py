"""From the bytes of an API description to its operations and their schemas. No I/O."""
