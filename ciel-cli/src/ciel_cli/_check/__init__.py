"""What `ciel check` looks for. Each module yields findings."""
