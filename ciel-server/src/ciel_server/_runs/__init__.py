"""Starting, resuming and following runs, apart from any request."""
