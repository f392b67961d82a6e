"""Gathering the events of a Messages stream."""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict

from ciel_models._layout import without
from ciel_models._messages import Json
from ciel_models._repeats import joined_arguments


class EventAccumulator:
    """Builds a message from its start, the pieces of its blocks, and its end."""

    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: list[_Block] = []
        self._latest: dict[int, _Block] = {}
        self._has_ended = False

    def reasoning_in(self, event: Json) -> str:
        return str((event.get("delta") or event.get("content_block") or {}).get("thinking") or "")

    def add(self, event: Json) -> str:
        match event["type"]:
            case "message_start":
                self._message = event["message"]
            case "content_block_start":
                self._latest[event["index"]] = block = _Block(event["content_block"])
                self._blocks.append(block)
                return str(event["content_block"].get("text") or "")
            case "content_block_delta":
                self._latest[event["index"]].add(event["delta"])
                return str(event["delta"].get("text") or "")
            case "content_block_stop" if event.get("incomplete"):
                self._latest[event["index"]].is_incomplete = True
            case "message_delta":
                usage = {**self._message.get("usage", {}), **without(event.get("usage") or {})}
                self._message |= {**event["delta"], "usage": usage}
            case "message_stop":
                self._has_ended = True
        return ""

    def whole(self) -> Json | None:
        if not self._has_ended:
            return None
        return {**self._message, "content": list(filter(None, map(_Block.whole, self._blocks)))}


class _Block:
    def __init__(self, start: Json) -> None:
        self.is_incomplete = False
        self._fields = start
        self._pieces: dict[str, list[str]] = defaultdict(list)

    def add(self, delta: Json) -> None:
        for name, value in without(delta, "type").items():
            if name in ("text", "thinking", "signature", "partial_json", "content"):
                self._pieces[name].append(value)
            elif name == "citation":
                self._fields["citations"] = [*(self._fields.get("citations") or ()), value]
            elif name == "encrypted_content":
                self._fields[name] = value

    def whole(self) -> Json | None:
        block = self._fields
        if self.is_incomplete and block["type"] != "text":  # Its text has been shown already.
            return None
        for name, pieces in self._pieces.items():
            if name != "partial_json":
                block[name] = (block.get(name) or "") + "".join(pieces)
            elif text := joined_arguments(pieces):
                block["input"] = text  # It stays text if it was cut off.
                with contextlib.suppress(ValueError, RecursionError):
                    block["input"] = json.loads(text)
        return block
