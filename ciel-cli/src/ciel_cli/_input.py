"""Reading what is piped in: UTF-8, UTF-16 as PowerShell saves it, or else Windows-1252."""

from __future__ import annotations

import codecs
import json
import sys
from collections.abc import Iterator

import click

MAX_BYTES = 16 * 1024 * 1024


def read_stdin() -> str:
    return _decode(sys.stdin.buffer.read(MAX_BYTES + 1))


def read_lines() -> Iterator[str]:
    """Each line as soon as it has come, so that another program can hold a conversation."""
    while raw := sys.stdin.buffer.readline(MAX_BYTES + 1):
        if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raw += sys.stdin.buffer.read(MAX_BYTES)  # Its line breaks are two bytes wide.
        yield from _decode(raw).split("\n")


def _decode(raw: bytes) -> str:
    if len(raw) > MAX_BYTES:
        raise click.UsageError("The input is over the limit of 16 MiB. Send less.")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")
