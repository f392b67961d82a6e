"""`python -m ciel_cli` is the `ciel` command."""

from ciel_cli._main import main

main(prog_name="ciel")
