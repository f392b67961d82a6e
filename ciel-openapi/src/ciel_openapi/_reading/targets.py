"""Which arguments of an operation choose whom or what it affects, for the injection guard.

1. A read goes only to `base_url`, so its only targets are URLs that the server might fetch.
2. A write's targets are its path parameters, and the fields, at any depth, that are named like
   a recipient, an account, a place or the id of something, or are described as an id.
3. A write stays undeclared, and so always asks, if it has no such argument, or takes a body
   whose fields are not described.
"""

import re

from ciel_openapi._reading.limits import check_cpu
from ciel_openapi._reading.schemas import Schema, Schemas
from ciel_openapi._reading.signatures import Signature

_MOST_TARGETS = 200
_DEEPEST = 8
_WORD = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+")
_URL_WORDS = re.compile(r"(url|uri|link|href|webhook|callback|endpoint|host|hostname|domain)s?")
_TARGET_WORDS = re.compile(
    rf"{_URL_WORDS.pattern}|(to|cc|bcc|recipient|receiver|destination|dest|target|payee|beneficiary"
    r"|email|mail|phone|mobile|msisdn|address|addr|iban|account|customer|contact|user|username"
    r"|login|member|owner|assignee|reviewer|collaborator|attendee|participant|invitee|guest"
    r"|subscriber|principal|subjects|people|team|group|org|organization|role|channel|room"
    r"|conversation|repo|repository|project|bucket|folder|path|parent|id|sid|gid|uid|uuid|guid"
    r"|arn)(e?s)?"
)
# Stripe calls such a field `charge`, and describes it as "The identifier of the charge to refund".
_DESCRIBES_AN_ID = re.compile(r"(?i)(the |an? )?(\w+ )?(id|identifier)s? (of|for)\b")
_URL_FORMATS = ("uri", "url", "hostname")


class _CannotTell(Exception):
    pass


class TargetFinder:
    """It remembers its work, since the operations of a document share most of their schemas."""

    def __init__(self, schemas: Schemas) -> None:
        self._schemas = schemas
        self._found: dict[tuple[str, int], list[str] | None] = {}

    def of_read(self, signature: Signature, schema: Schema) -> list[str]:
        targets = []
        for name, field in signature.arguments.items():
            inner = schema["properties"][name]
            is_url = inner.get("format") in _URL_FORMATS or _has_word(field.name, _URL_WORDS)
            if is_url and not _is_choice(inner):
                targets.append(name)
        return targets

    def of_write(self, signature: Signature, schema: Schema) -> list[str] | None:
        targets: list[str] = []
        try:
            for name, field in signature.arguments.items():
                inner = schema["properties"][name]
                if field.location == "whole_body":
                    return None
                if field.location == "path":
                    targets.append(name)
                else:
                    targets += self._in_field(name, field.name, inner, _DEEPEST)
        except _CannotTell:
            return None
        return targets if targets and not signature.takes_extra else None

    def _in_field(self, step: str, name: str, schema: Schema, depth: int) -> list[str]:
        if _is_choice(schema):
            return []
        if (
            schema.get("format") in ("email", *_URL_FORMATS)
            or _has_word(name, _TARGET_WORDS)
            or _DESCRIBES_AN_ID.match(schema.get("description", ""))
        ):
            return [step]
        paths = self._inside(schema, depth)
        if paths and "." in step:  # A dotted path cannot name it.
            raise _CannotTell
        return [f"{step}.{path}" for path in paths]

    def _inside(self, schema: Schema, depth: int) -> list[str]:
        check_cpu()
        if depth == 0:
            raise _CannotTell
        if reference := schema.get("$ref"):
            return self._inside_definition(reference, depth)
        paths: list[str] = []
        for name, inner in schema.get("properties", {}).items():
            paths += self._in_field(name, name, inner, depth - 1)
        for inner in (*schema.get("allOf", ()), *schema.get("anyOf", ())):
            paths += self._inside(inner, depth)
        for inner in filter(None, [schema.get("items"), *schema.get("prefixItems", ())]):
            paths += self._inside(inner, depth - 1)
        values = schema.get("additionalProperties")
        if len(paths) > _MOST_TARGETS or (
            isinstance(values, dict) and self._inside(values, depth - 1)
        ):
            raise _CannotTell
        return list(dict.fromkeys(paths))

    def _inside_definition(self, reference: str, depth: int) -> list[str]:
        key = reference, depth
        if key not in self._found:
            self._found[key] = None
            self._found[key] = self._inside(self._schemas.definition(reference), depth)
        if (paths := self._found[key]) is None:
            raise _CannotTell
        return paths


def _has_word(name: str, words: re.Pattern[str]) -> bool:
    return any(words.fullmatch(word.lower()) for word in _WORD.findall(name))


def _is_choice(schema: Schema) -> bool:
    """A flag, or one of a few given values, names nobody."""
    return schema.get("type") in ("boolean", ["boolean", "null"]) or "enum" in schema
