"""From the name of a model to a GGUF file on this machine.

The default model's revision is pinned, and only its converted file is kept. If several processes
fetch a model at once, one does the work, and the file appears only when it is whole.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import attrs
import filelock
import platformdirs

from ciel import ConfigError
from ciel.providers import ProviderError

_DISK_FAULTS = errno.ENOSPC, errno.EACCES, errno.EROFS
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/((?:\w[\w.+-]*/)*\w[\w.+-]*\.gguf)", re.ASCII | re.I)


@attrs.frozen
class Checkpoint:
    """A model that its makers publish as safetensors, and that is converted here."""

    repository: str
    revision: str
    pre_tokenizer: str
    size: str
    extra_files: tuple[str, ...] = ()


DEFAULT = Checkpoint(
    "ibm-granite/granite-4.0-350m",
    revision="bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2",
    pre_tokenizer="dbrx",
    size="0.7 GB",
    extra_files=("chat_template.jinja",),
)


def locate(model: str | None) -> Path:
    """The file of the default model, of `PATH.gguf` or of `OWNER/REPO/FILE.gguf`."""
    if model is None:
        return converted(DEFAULT)
    path = Path(os.path.expanduser(model))
    if os.path.isfile(path):
        return _checked(path.absolute())
    if on_hub := _HUB_FILE.fullmatch(model):
        return _checked(_published(*on_hub.groups()))
    raise ConfigError(
        f"There is no model file at {str(path.absolute())!r}. "
        "Use 'local', 'local:PATH.gguf' or 'local:OWNER/REPO/FILE.gguf'."
    )


def converted(checkpoint: Checkpoint) -> Path:
    """The checkpoint as an 8-bit GGUF file."""

    def build(scratch: Path) -> Path:
        from ciel_models._local._convert import convert

        _say(f"Downloading {checkpoint.repository} ({checkpoint.size}). This happens once.")
        usual = "config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"
        for name in (*checkpoint.extra_files, *usual):
            _download(checkpoint.repository, name, scratch, checkpoint.revision)
        _say(f"Converting it for llama.cpp, into {target}")
        convert(scratch, scratch / target.name, pre_tokenizer=checkpoint.pre_tokenizer)
        return scratch / target.name

    stem = checkpoint.repository.partition("/")[2]
    target = _cache() / f"{stem}-{checkpoint.revision[:8]}-q8_0.gguf"
    return _cached(target, build)


def _published(repository: str, name: str) -> Path:
    def build(scratch: Path) -> Path:
        _say(f"Downloading {name} from {repository}. This happens once.")
        return _checked(_download(repository, name, scratch))

    return _cached(_cache() / repository / name, build)


def hub_file(repository: str, name: str, revision: str | None, alternative: str) -> Path:
    """Any file of a repository. `alternative` tells how to do without the download."""

    def build(scratch: Path) -> Path:
        _say(f"Downloading {name} from {repository}. This happens once.")
        return _download(repository, name, scratch, revision, alternative)

    return _cached(_cache() / repository / (revision or "main") / name, build)


def _cache() -> Path:
    chosen = os.environ.get("CIEL_CACHE_DIR") or platformdirs.user_cache_dir("ciel")
    return Path(os.path.expanduser(chosen)).absolute() / "models"


def _cached(target: Path, build: Callable[[Path], Path]) -> Path:
    """Build `target` unless it is there. One process builds, and the file appears only whole."""
    scratch = target.with_name(target.name + ".partial")
    try:
        if target.exists():
            return target
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(target.with_name(target.name + ".lock"))
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            _say(f"Waiting for another process to fetch {target.name}.")
            lock.acquire()
        try:
            if not target.exists():
                scratch.mkdir(exist_ok=True)  # kept after a failure, with the files that came
                built = build(scratch)
                with built.open("r+b") as file:
                    os.fsync(file.fileno())
                built.replace(target)
                shutil.rmtree(scratch, ignore_errors=True)
        finally:
            lock.release()
    except OSError as error:
        raise ProviderError(
            f"The model cannot be stored in {target.parent}: {error}. "
            "Make room there, or set CIEL_CACHE_DIR to another folder."
        ) from error
    return target


def _download(
    repository: str,
    name: str,
    folder: Path,
    revision: str | None = None,
    alternative: str = "give a file on this machine as 'local:PATH.gguf'",
) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    try:
        # With no connection this fails at once, where the download would retry for a long while.
        with contextlib.suppress(HfHubHTTPError):
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, name, revision=revision))
        return Path(hub.hf_hub_download(repository, name, revision=revision, local_dir=folder))
    except Exception as error:  # the hub's client lets its transports' own errors through
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            raise
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ProviderError(
            f"Could not download {name} of {repository} from the Hugging Face hub: {cause}\n"
            f"Check the name and the connection (a gated model needs HF_TOKEN), or {alternative}."
        ) from error


def _checked(path: Path) -> Path:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ConfigError(f"The model file cannot be read: {error}.") from error
    if magic != b"GGUF":
        raise ConfigError(
            f"{str(path)!r} is not a GGUF file. It may be a web page or a Git LFS pointer that "
            "was saved in place of the model: download the model itself."
        )
    return path


def _say(news: str) -> None:
    print(f"ciel: {news}", file=sys.stderr, flush=True)
