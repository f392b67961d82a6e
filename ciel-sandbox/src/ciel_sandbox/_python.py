"""What a Python environment needs to read, found without running any of its code.

An environment's own files say where its code lies, and a package can write those files. So outside
the environment only what looks like code is granted, never a folder because it was named.
"""

import ast
import functools
import os
import re
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ciel_sandbox._errors import SandboxError
from ciel_sandbox._sandbox import Sandbox

_CODE = (".py", ".so")
_METADATA = (".dist-info", ".egg-info")
_PROJECT_FILES = {"pyproject.toml", "setup.py", "setup.cfg", "ciel.toml", ".env", ".git"}
_is_private = re.compile(r"^\.|^ciel.*\.toml$|\.(env|key|pem|db(-\w+)?|sqlite[\w-]*)$").search
_MOST_LINKS = 40
_NAMESPACE_DEPTH = 3


def python_paths(executable: str | os.PathLike[str], *, private: Sequence[Path] = ()) -> list[Path]:
    """Return what a Python must be able to read: itself, its libraries and editable packages.

    Args:
        executable: Such as `sys.executable`.
        private: Folders of which nothing but code may be seen, such as the config's. The current
            folder is always one.
    """
    program = Path(os.path.abspath(executable))
    if not program.is_file():
        raise SandboxError(f"there is no Python at {program}. Give the path of one.")
    links = list(_links(program))
    paths = [link.parent if link.parent.name == "bin" else link for link in links]
    for prefix in _prefixes(program):
        is_environment = (prefix / "pyvenv.cfg").exists() or (prefix / "conda-meta").exists()
        names = ["lib", "lib64", *(["pyvenv.cfg", "share", "ssl"] if is_environment else [])]
        paths += [prefix / name for name in names]
        paths.append(prefix / "Python")  # This is the library of a framework build on macOS.
    sites = site_folders(program)
    sources = _Sources(sites, {Path.cwd(), *(folder.resolve() for folder in private)})
    paths += [*sites, *sources.find()]
    return _outermost(path for path in paths if path.exists())


def site_folders(program: Path) -> list[Path]:
    """Return the folders in which an environment's packages are installed."""
    prefixes = _prefixes(program)
    if _option(program, "include-system-site-packages") == "false":
        prefixes = prefixes[:1]
    patterns = "lib*/python3*/*-packages", "local/lib/python3*/*-packages"
    found = [path for prefix in prefixes for pattern in patterns for path in prefix.glob(pattern)]
    return [*found, *filter(None, [user_site(program)])]


def user_site(program: Path) -> Path | None:
    """Return where `pip install --user` puts packages, if this is the host's own Python."""
    is_used = str(program) == sys.executable and site.getusersitepackages() in sys.path
    return Path(site.getusersitepackages()) if is_used else None


def _links(program: Path) -> Iterator[Path]:
    for _ in range(_MOST_LINKS):
        yield program
        if not program.is_symlink():
            return
        program = Path(os.path.normpath(program.parent / os.readlink(program)))


def _prefixes(program: Path) -> list[Path]:
    """The environment, and then the installations of Python that it rests on."""
    places = [link.parent.parent for link in (*_links(program), program.resolve())]
    if home := _option(program, "home"):
        places.append(Path(os.path.abspath(home)).parent)
    bases = [place for place in places if any(place.glob("lib*/python3*/os.py"))]
    is_virtual = (places[0] / "pyvenv.cfg").exists()
    return list(dict.fromkeys([places[0], *bases] if is_virtual else bases))


def _option(program: Path, key: str) -> str | None:
    text = _text_of(program.parent.parent / "pyvenv.cfg")
    found = re.search(rf"^{key} *= *(.+?) *$", text, re.MULTILINE)
    return found[1] if found else None


def _text_of(path: Path) -> str:
    with suppress(OSError):
        if path.is_file():
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                return file.read(2**20).replace("\0", "")
    return ""


def _outermost(paths: Iterable[Path]) -> list[Path]:
    wanted, system = dict.fromkeys(paths), set(map(Path, Sandbox.system_paths()))
    covering = wanted.keys() | system
    return [path for path in wanted if path not in system and covering.isdisjoint(path.parents)]


class _Sources:
    """Finds the code of editable installs, which lies among the files of a project."""

    def __init__(self, sites: list[Path], private: set[Path]) -> None:
        self._sites = sites
        self._private = private
        self._other_sites: set[Path] = set()

    def find(self) -> Iterator[Path]:
        for folder in self._sites:
            yield from self._in_site(folder)

    def _in_site(self, folder: Path) -> Iterator[Path]:
        for file in folder.glob("*.pth"):
            for line in _text_of(file).splitlines():
                if line.strip() and not line.startswith(("#", "import ", "import\t")):
                    with suppress(OSError, RuntimeError):  # The line may be anything.
                        yield from self._under_root(Path(os.path.abspath(folder / line.rstrip())))
        # Setuptools and Hatch can also map each module to its place, in a module of their own.
        for file in folder.glob("_*editable*.py"):
            for place in _paths_in(_text_of(file)):
                with suppress(OSError):
                    yield from self._module(place.parent if place.stem == "__init__" else place)
                    yield from self._module(Path(f"{place}.py"))

    def _under_root(self, root: Path) -> Iterator[Path]:
        real = root.resolve()
        if real.name in ("site-packages", "dist-packages"):
            if real not in self._other_sites:  # Its editable installs count too.
                self._other_sites.add(real)
                yield from (root, *self._in_site(root))
            return
        entries = _entries(root)
        is_project = real in self._private or _PROJECT_FILES & {entry.name for entry in entries}
        # A project's own scripts, such as settings.py, are no part of what it installs.
        installed = self._installed_names if is_project else None
        parts: list[Path] = []
        for entry in entries:
            if entry.suffix in _METADATA:
                parts += self._package(entry)
            elif installed is None or entry.stem in installed or _is_package(entry):
                parts += self._module(entry)
        # Landlock lets Python list only a folder that is granted whole, as src/ usually can be.
        yield from [root] if parts and parts == entries and not is_project else parts

    @functools.cached_property
    def _installed_names(self) -> set[str]:
        names = set()
        for folder in (path for each in self._sites for path in each.glob("*.dist-info")):
            names.add(folder.name.partition("-")[0].lower())
            names.update(re.findall(r"= *(\w+)", _text_of(folder / "entry_points.txt")))
            names.update(_text_of(folder / "top_level.txt").split())
        return names

    def _module(self, place: Path, depth: int = 0) -> Iterator[Path]:
        if place.is_symlink() or not place.name.partition(".")[0].isidentifier():
            return
        if place.suffix in _CODE and place.is_file():
            yield place
        elif _is_package(place):
            yield from self._package(place)
        elif depth < _NAMESPACE_DEPTH and place.name != "__pycache__":
            for entry in _entries(place):
                yield from self._module(entry, depth + 1)

    def _package(self, folder: Path) -> list[Path]:
        """Return the folder itself if nothing in it is private, and otherwise its other parts."""
        if folder.is_symlink():
            return []
        if folder.resolve() in self._private:
            entries = _entries(folder)
            return [path for entry in entries for path in self._module(entry, _NAMESPACE_DEPTH)]
        parts: list[str | Path] = []
        is_whole = True
        with suppress(OSError), os.scandir(folder) as listing:
            for entry in listing:
                if _is_private(entry.name):
                    is_whole = False
                elif entry.is_dir(follow_symlinks=False):
                    parts += (inner := self._package(Path(entry.path)))
                    is_whole &= inner == [Path(entry.path)]
                elif not entry.is_symlink():  # Inside a granted folder, a link leads nowhere new.
                    parts.append(entry.path)
            return [folder] if is_whole else list(map(Path, parts))
        return []


def _is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _paths_in(source: str) -> Iterator[Path]:
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Constant) and re.fullmatch(r"/[^\0]+", str(node.value)):
                yield Path(os.path.abspath(str(node.value)))
