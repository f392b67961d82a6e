"""The chosen operations of a document, each with all that its tool needs."""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ciel.runtime import did_you_mean
from ciel_openapi._reading.document import Document, Entry, as_prose
from ciel_openapi._reading.limits import (
    MAX_DESCRIPTION,
    MAX_SHOWN_SCHEMA,
    DocumentError,
    Limits,
    UnmatchedName,
    check_cpu,
)
from ciel_openapi._reading.operations import read_operation
from ciel_openapi._reading.schemas import Schema, Schemas
from ciel_openapi._reading.shortening import Shortener
from ciel_openapi._reading.signatures import Signature, SignatureBuilder, Supplied
from ciel_openapi._reading.targets import TargetFinder
from ciel_openapi._reading.untrusted import quick_checks

_MOST_FAULTS = 20
_MOST_HINTS = 10  # Each hint compares a name with all the others.
_MAX_UNTRUSTED_SCHEMA = 100_000


class Selection(NamedTuple):
    """The keys of the config that choose and name the tools."""

    tags: tuple[str, ...] | None
    tools: tuple[str, ...] | None
    exclude: tuple[str, ...]
    prefix: str


class Endpoint(NamedTuple):
    name: str
    description: str
    shown_schema: Schema
    full_schema: Callable[[], Schema]
    signature: Signature
    targets: list[str] | None


class EndpointReader:
    """Reads the operations. One that cannot be used is left out, with a sentence in `faults`."""

    def __init__(
        self, document: Document, selection: Selection, supplied: Supplied, limits: Limits
    ) -> None:
        self._document = document
        self._selection = selection
        self._supplied = supplied
        self._limits = limits
        self._schemas = Schemas(document, is_trusted=limits.is_trusted)
        self._shortener = Shortener(self._schemas, MAX_SHOWN_SCHEMA)
        self._bounder = Shortener(self._schemas, _MAX_UNTRUSTED_SCHEMA)
        self._targets = TargetFinder(self._schemas)
        self._characters = 0
        self._unmatched = 0
        self.faults: list[str] = []

    def read(self) -> list[Endpoint]:
        endpoints: list[Endpoint] = []
        problems = list(self._document.faults)
        chosen, limits = self._choose(), self._limits
        for entry in chosen:
            if len(endpoints) >= limits.tools or self._characters > limits.schema_characters:
                self.faults.append(
                    f"Only the first {len(endpoints):,} of its {len(chosen):,} operations are "
                    "offered. Choose fewer with tags or tools."
                )
                break
            check_cpu()
            name = self._selection.prefix + entry.name
            try:
                endpoints.append(self._endpoint(name, entry))
            except DocumentError as error:
                problems.append(f"The operation {name!r} is left out: {error}")
            except RecursionError:
                problems.append(f"The operation {name!r} is left out: it is nested too deeply.")
        problems += [f"A value is not checked: {text}" for text in self._schemas.faults.values()]
        self.faults += problems[:_MOST_FAULTS]
        if len(problems) > _MOST_FAULTS:
            self.faults.append(f"There are {len(problems) - _MOST_FAULTS:,} more such faults.")
        self._check_fixed_names(endpoints)
        return endpoints

    def _choose(self) -> list[Entry]:
        entries = self._document.entries
        tags, tools, exclude, _ = self._selection
        if not entries:
            self.faults.append("Its description has no operations under paths.")
        excluded = set()
        for pattern in exclude:
            if not (names := self._names_matching(pattern)):
                # To go on would offer the very tool that the host meant to withhold.
                raise _switched_off(self._no_such_operation(pattern, "exclude"))
            excluded |= names
        wanted = self._names_with_tags(tags or ())
        for pattern in tools or ():
            wanted |= (names := self._names_matching(pattern))
            if not names and self._count_unmatched():
                self.faults.append(self._no_such_operation(pattern, "tools"))
        if self._unmatched > _MOST_HINTS:
            more = self._unmatched - _MOST_HINTS
            self.faults.append(f"{more:,} more of the names in tags and tools match nothing.")
        takes_all = tags is None and tools is None
        return [e for e in entries if (takes_all or e.name in wanted) and e.name not in excluded]

    def _count_unmatched(self) -> bool:
        """Count a name that matches nothing, and tell whether it gets a fault of its own."""
        check_cpu()
        self._unmatched += 1
        return self._unmatched <= _MOST_HINTS

    def _names_with_tags(self, tags: tuple[str, ...]) -> set[str]:
        names_by_tag: dict[str, set[str]] = {}
        for entry in self._document.entries if tags else ():
            check_cpu()
            for tag in entry.tags:
                names_by_tag.setdefault(tag.casefold(), set()).add(entry.name)
        names = set()
        for tag in tags:
            names |= names_by_tag.get(tag.casefold(), set())
            if tag.casefold() not in names_by_tag and self._count_unmatched():
                hint = did_you_mean(tag, names_by_tag, or_list=True)[:1000]
                self.faults.append(f"No operation has the tag {tag!r}.{hint}")
        return names

    def _names_matching(self, pattern: str) -> set[str]:
        check_cpu()
        matches, prefix = re.compile(fnmatch.translate(pattern)).match, self._selection.prefix
        return {
            entry.name
            for entry in self._document.entries
            if any(map(matches, (entry.name, prefix + entry.name, entry.operation_id[:200])))
        }

    def _no_such_operation(self, pattern: str, key: str) -> str:
        # The core removes restricted names from a fault, and knows them with their prefix.
        prefix = self._selection.prefix
        hint = did_you_mean(prefix + pattern, [prefix + e.name for e in self._document.entries])
        return f"It has no operation {pattern!r}, which the key {key} names.{hint}"

    def _endpoint(self, name: str, entry: Entry) -> Endpoint:
        operation = read_operation(self._document, entry)
        builder = SignatureBuilder(self._schemas, operation, self._supplied)
        builder.build()
        schema, signature = builder.schema, builder.signature
        whole = schema | {"allOf": builder.rules} if builder.rules else schema
        shown, size = self._shortener.fit(schema)
        self._characters += size
        full_schema: Callable[[], Schema]
        if self._limits.is_trusted:
            full_schema = functools.partial(_with_definitions, self._schemas, whole)
        else:  # With a `$ref`, a short schema can make validation take years.
            bounded, _ = self._bounder.fit(whole, may_refer=False)
            full_schema = functools.partial(quick_checks, bounded)
        find_targets = self._targets.of_read if signature.is_read else self._targets.of_write
        description = _description(entry, builder.notes)
        targets = find_targets(signature, schema)
        return Endpoint(name, description, shown, full_schema, signature, targets)

    def _check_fixed_names(self, endpoints: list[Endpoint]) -> None:
        """Refuse a misspelt name in `fixed`, which would leave the real value to the model."""
        used = {field.name.lower() for each in endpoints for field in each.signature.fixed}
        unused = set(self._supplied.fixed - used)
        known: set[str] = set()
        for signature in self._all_signatures() if unused else ():
            unused -= {field.name.lower() for field in signature.fixed}
            known |= {field.name for field in signature.arguments.values()}
            if not unused:
                return
        for name in sorted(unused):
            raise _switched_off(
                f"No operation has a parameter or a body field {name!r}, which the key fixed "
                f"names.{did_you_mean(name, known) or ' A header of your own belongs in headers.'}"
            )

    def _all_signatures(self) -> Iterator[Signature]:
        for entry in self._document.entries:
            try:
                operation = read_operation(self._document, entry)
                builder = SignatureBuilder(self._schemas, operation, self._supplied)
                builder.build()
            except (DocumentError, RecursionError):
                continue
            yield builder.signature


def _switched_off(problem: str) -> UnmatchedName:
    return UnmatchedName(f"{problem} No tool is offered until that name is corrected or removed.")


def _with_definitions(schemas: Schemas, schema: Schema) -> Schema:
    definitions = dict(schemas.definitions_for(schema))
    return schema | {"$defs": definitions} if definitions else schema


def _description(entry: Entry, notes: list[str]) -> str:
    summary = as_prose(entry.operation.get("summary"), 300)
    details = as_prose(entry.operation.get("description"), MAX_DESCRIPTION)
    lines = [details] if details.startswith(summary) else [summary, details]
    if entry.operation.get("deprecated") is True:
        lines.insert(0, "Deprecated.")
    ending = as_prose(" ".join([f"({entry.method} {entry.path[:200]})", *notes]), 800)
    start = as_prose("\n".join(lines), MAX_DESCRIPTION - len(ending) - 1)
    return f"{start}\n{ending}".strip()
