"""The exit codes of every command."""

OK = 0
FAILED = 1
MISTAKE = 2  # In the command line or the config. It is also click's code for usage errors.
WAITING = 3
LIMITED = 4
INTERRUPTED = 130
