"""JSON or YAML, perhaps gzipped and in any charset, as plain data."""

import gzip
import io
import json
import re
import zlib
from typing import Any

from ciel.documents import decode
from ciel_openapi._reading.limits import DocumentError, Limits

# Half of an escaped pair is no character, and no request to a model could carry it.
_LONE_SURROGATE = re.compile(
    r"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)"
)


def parse(data: bytes, limits: Limits) -> Any:
    if data.startswith(b"\x1f\x8b"):
        data = _unzip(data, limits.size + 1)
    if len(data) > limits.size:
        raise DocumentError(f"it is larger than {limits.size:,} bytes.")
    text = decode(data)
    if text is None:
        raise DocumentError("it is not text. Give a JSON or YAML file.")
    if re.match(r"\s*<", text):
        raise DocumentError("it is a web page or XML. Give the JSON or YAML file itself.")
    if re.match(r'\s*(\{\s*["/]|/[/*])', text):
        return _parse_json(text, limits)

    from ciel_openapi._reading.yaml import parse_yaml

    return parse_yaml(text, limits)


def _unzip(data: bytes, most: int) -> bytes:
    unzipped = bytearray()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            while len(unzipped) < most and (chunk := file.read(2**20)):
                unzipped += chunk
    except (OSError, EOFError, zlib.error) as error:
        raise DocumentError(f"its gzip data is damaged ({error}).") from None
    return bytes(unzipped)


def _parse_json(text: str, limits: Limits) -> Any:
    # This counts a few too many, but does so before any memory is spent.
    if sum(map(text.count, ",[{")) > limits.values:
        raise DocumentError(f"it has more than {limits.values:,} values.")
    text = _LONE_SURROGATE.sub(r"\\ufffd", text)
    try:
        # A hook in Python lets other threads run, which the parser in C alone does not.
        return json.loads(text, strict=False, object_hook=lambda mapping: mapping)
    except json.JSONDecodeError as error:
        raise DocumentError(f"line {error.lineno}, column {error.colno}: {error.msg}.") from None
    except RecursionError:
        raise DocumentError("it is nested too deeply.") from None
    except ValueError:
        raise DocumentError("it has a number with thousands of digits.") from None
