"""Concurrency that knows nothing of tools: threads, slots, pools, the background loop."""
