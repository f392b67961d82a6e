"""The setup of `ciel check --isolated`."""

import contextlib
import functools
import tomllib

import attrs

import ciel
from ciel.runtime import Config
from ciel_cli._setup import Setup, config_file


@attrs.frozen(kw_only=True)
class IsolatingSetup(Setup):
    """Its config isolates the toolset `isolate`, even if the file does not."""

    isolate: str

    @functools.cached_property
    def config(self) -> Config:
        path = config_file(self)
        config = Config(path, check_plugin_keys=False)
        if self.isolate in config.isolated:
            return config
        try:
            written = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
        except ValueError:
            raise ciel.ConfigError(
                f"--isolated needs {path} in plain UTF-8. Save it so, or use `isolate` in it."
            ) from None
        with contextlib.chdir(config.folder):  # A mapping's paths start at the current folder.
            isolated = [*config.isolated, self.isolate]
            return Config(written | {"isolate": isolated}, check_plugin_keys=False)
