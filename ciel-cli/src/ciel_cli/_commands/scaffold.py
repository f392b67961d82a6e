"""`ciel new`, `ciel init` and `ciel completion`: commands that write something to start from."""

from __future__ import annotations

import re
import shlex
import shutil
import tempfile
from pathlib import Path

import click
from click.shell_completion import get_completion_class

import ciel
from ciel_cli._output import print_text
from ciel_cli._setup import DEFAULT_CONFIG

_PACKAGE = Path(__file__).resolve().parent.parent


@click.command()
@click.argument("words", metavar="NAME", nargs=-1, required=True)
@click.option(
    "--output-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    metavar="FOLDER",
    help="Where to put it; here by default.",
)
def new(words: tuple[str, ...], output_dir: Path) -> None:
    """Create the package ciel-NAME: a toolset with tests."""
    from cookiecutter import exceptions, main  # type: ignore[import-untyped]

    # Cookiecutter renders the name before the template can refuse it, so no brace may be in it.
    name = re.sub(r"[{}]", "?", " ".join(words))
    with tempfile.TemporaryDirectory() as scratch:
        try:
            made = main.cookiecutter(
                str(_template()),
                no_input=True,
                extra_context={"toolset_name": name},
                output_dir=str(output_dir),
                default_config={"replay_dir": scratch, "cookiecutters_dir": scratch},
            )
        except exceptions.OutputDirExistsException as error:
            problem = str(error).removeprefix("Error: ")
            raise ciel.ConfigError(f"{problem}. Choose another name, or move it away.") from None
        except exceptions.CookiecutterException as error:
            raise ciel.ConfigError(str(error)) from None

    folder = output_dir / Path(made).name
    for cache in list(folder.rglob("__pycache__")):  # pip compiles the template as it installs it.
        shutil.rmtree(cache)
    # Without a slash, pip would look the name up in a registry.
    path = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    toolset = folder.name.removeprefix("ciel-")
    print_text(
        f"Created {folder}. Next:\n\n"
        f"  pip install -e {path}\n"
        f"  ciel call count_words text='to be or not to be' --toolset {toolset}\n"
        f"  ciel check {toolset}"
    )


def _template() -> Path:
    """A wheel carries the template; an editable install reads it from the checkout."""
    packaged = _PACKAGE / "_template"
    return packaged if packaged.is_dir() else _PACKAGE.parents[2] / "plugins-template"


@click.command()
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path), default=DEFAULT_CONFIG)
def init(path: Path) -> None:
    """Write a commented ciel.toml."""
    try:
        with path.open("xb") as file:
            file.write((_PACKAGE / "starter.toml").read_bytes())
    except FileExistsError:
        raise ciel.ConfigError(f"{path} exists already. Move it away, or name another.") from None
    print_text(f"Wrote {path}. Edit it, then run `ciel check`.")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands in a shell.

    \b
      bash, in ~/.bashrc:    eval "$(ciel completion bash)"
      zsh, in ~/.zshrc:      eval "$(ciel completion zsh)"
      fish, in config.fish:  ciel completion fish | source
    """
    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(context.find_root().command, {}, "ciel", "_CIEL_COMPLETE").source())
