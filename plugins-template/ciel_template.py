"""What the template works out for itself: a valid name, and where to install Ciel's core from."""

import json
import re
import unicodedata
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from cookiecutter.exceptions import FailedHookException
from jinja2 import Environment
from jinja2.ext import Extension
from slugify import slugify

LONGEST_NAME = 40
TAKEN = {
    *("bridges", "builtins", "ciel", "cli", "core", "file", "framework", "http", "ledger"),
    *("code", "mcp", "models", "openapi", "sandbox", "server", "shell", "template", "temporal"),
}


class Ciel(Extension):
    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        environment.filters["toolset_slug"] = toolset_slug
        environment.filters["beside_core"] = beside_core
        environment.globals["ciel_core"] = ciel_core


def toolset_slug(name: str) -> str:
    """`Año Nuevo` becomes `ano-nuevo`. The prefix `ciel_` makes any such name a valid module."""
    # Cookiecutter prints a FailedHookException as it is, without a traceback.
    slug = slugify(name).removeprefix("ciel-")
    if not slug or not all(map(_may_be_in_a_name, name)):
        raise FailedHookException("Name a toolset with letters, digits, spaces, - and _ only.")
    if len(slug) > LONGEST_NAME:
        raise FailedHookException(f"Shorten the name to at most {LONGEST_NAME} characters.")
    if slug in TAKEN:
        raise FailedHookException(f"Ciel itself uses the name {slug!r}. Try my-{slug}.")
    return slug


def _may_be_in_a_name(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN" or bool(re.match(r"[\s._-]", character))


def ciel_core() -> str:
    """A path or URL for pip. The bare name would send it to a registry, where ours is not."""
    beside = Path(__file__).resolve().parent.parent / "ciel-core"
    if beside.is_dir():
        return beside.as_uri()
    return _origin("ciel-core") or _origin("ciel-framework") or "../ciel-core"


def beside_core(core: str, sibling: str) -> str:
    """The path or URL of another of Ciel's distributions, from that of the core."""
    return re.sub(r"(.*ciel[-_])core", rf"\g<1>{sibling}", core)


def _origin(distribution: str) -> str | None:
    """Where the core was installed from, if that place is still there."""
    try:
        record = json.loads(metadata.distribution(distribution).read_text("direct_url.json") or "0")
    except metadata.PackageNotFoundError:
        return None
    if not record:
        return None
    url: str = record["url"]
    if vcs := record.get("vcs_info"):
        return f"{vcs['vcs']}+{url}@{vcs['commit_id']}#subdirectory=ciel-core"
    is_here = url.startswith("file:") and Path(url2pathname(urlsplit(url).path)).exists()
    return url if is_here and distribution == "ciel-core" else None
