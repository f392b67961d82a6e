"""The first script of a worker. It makes editable installs importable, and then runs `serve.py`."""

import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, all_suffixes
from importlib.util import spec_from_file_location


class UnlistedFinder:
    """Finds modules in a folder that may not be listed, since it also holds the host's files."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        namespace = []
        for folder in filter(_is_unlisted, path or sys.path):
            stem = os.path.join(folder, name.rpartition(".")[2])
            for file in (f"{stem}/__init__.py", *(stem + suffix for suffix in all_suffixes())):
                if os.path.isfile(file):
                    return spec_from_file_location(name, file)
            if os.path.isdir(stem):
                namespace.append(stem)
        if not namespace:
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = namespace
        return spec


def _is_unlisted(folder: str) -> bool:
    try:
        os.scandir(folder).close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


if __name__ == "__main__":
    sys.meta_path.append(UnlistedFinder)
    runpy.run_path(os.path.join(os.path.dirname(__file__), "serve.py"), run_name="__main__")
