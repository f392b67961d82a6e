"""Puts the toolset template, whose one source is ../plugins-template, into what is built."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

TEMPLATE = "plugins-template"


class TemplateHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # It reads the template from the checkout.
            return
        in_sdist, in_checkout = Path(self.root, TEMPLATE), Path(self.root).parent / TEMPLATE
        source = in_sdist if in_sdist.is_dir() else in_checkout
        target = TEMPLATE if self.target_name == "sdist" else "ciel_cli/_template"
        build_data["force_include"][str(source)] = target
