"""A Griffe extension that shows the code as its users see it.

Ciel defines its names in private modules and exports them from public ones. This extension reads
the source without importing it, and refills each public module with objects that mention only
public names.
"""

import copy
import dataclasses
import functools
import re
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = sorted(path.parent.name for path in ROOT.glob("ciel-*/src/*/__init__.py"))

RECORD_DECORATORS = ("attrs.define", "attrs.frozen", "dataclasses.dataclass")
FIELD_FUNCTIONS = ("attrs.field", "dataclasses.field", "pydantic.Field")
SPECIAL_METHODS = ("__call__", "__enter__", "__aenter__", "__iter__", "__aiter__")
SHOWN_LABELS = {"async", "classmethod", "staticmethod", "property", "abstractmethod"}
CONTEXT_MANAGERS = {
    "contextlib.contextmanager": "AbstractContextManager",
    "contextlib.asynccontextmanager": "AbstractAsyncContextManager",
}
FORWARD_REFERENCE = re.compile(r"'[A-Z]\w+'")
KEYWORD = griffe.ParameterKind.keyword_only


class PublicApi(griffe.Extension):
    """`not_built` names the classes whose constructors are not for users."""

    def __init__(self, not_built=()):
        self.not_built = not_built
        self.collection = None
        self.homes = {}  # It maps where a public object is defined to where it is documented.

    def on_package(self, *, pkg, loader, **_):
        if self.collection is not None:
            return
        # Packages name each other's classes, so all must be there before any is changed.
        self.collection = loader.modules_collection
        for name in PACKAGES:
            if name not in self.collection:
                loader.load(name, try_relative_path=False)

        modules = [each for name in PACKAGES for each in public_modules(self.collection[name])]
        exports = {m: {str(n): self.find(f"{m.path}.{n}") for n in m.exports} for m in modules}
        for module, named in exports.items():
            for name, source in named.items():
                if source.package is module.package:
                    self.homes.setdefault(source.path, f"{stated_home(source, module)}.{name}")

        shown = {m: [self.export(m, *item) for item in exports[m].items()] for m in modules}
        specs = self.collection["ciel._plugins.hooks"].functions.values()
        hooks = griffe.Module("hooks", filepath=self.collection["ciel"].filepath)
        shown[hooks] = [self.function(spec) for spec in specs if not spec.is_alias]
        self.collection["ciel"].set_member("hooks", hooks)
        for module, members in shown.items():
            fill(module, sorted(members, key=lambda member: member.extra["ciel"].get("rank", 0)))

    def find(self, path):
        """Return our own object of that path, following imports, or None if it is not ours."""
        try:
            found = self.collection[path]
            return found.final_target if found.is_alias else found
        except (KeyError, griffe.AliasResolutionError, griffe.CyclicAliasError):
            return None

    def lineage(self, kind):
        """Return a class and those of its bases that are ours, the most basic one first."""
        bases = filter(None, (self.find(base.canonical_path) for base in kind.bases))
        return [*(each for base in bases for each in self.lineage(base)), kind]

    def descends_from(self, kind, *endings):
        bases = [base for each in self.lineage(kind) for base in each.bases]
        return any(base.canonical_path.endswith(endings) for base in bases)

    def export(self, module, name, source):
        """Return what a module shows under a name. Errors and second names come last."""
        home = self.homes[source.path]
        if home != f"{module.path}.{name}":
            shown = griffe.Attribute(name)
            describe(shown, f"This is another name for [`{home}`][{home}].")
            shown.extra["ciel"]["rank"] = 2
        elif source.is_class:
            shown = self.kind(source)
            shown.extra["ciel"]["rank"] = int(self.descends_from(source, "Exception", "Error"))
        else:
            shown = self.function(source) if source.is_function else self.attribute(source)
        shown.name = name
        return shown

    def expression(self, node, within=()):
        """Copy an expression, with public paths for our names and private aliases written out.

        `within` holds the aliases that are being written out, the innermost one last.
        """
        if isinstance(node, list | tuple):
            return [self.expression(each, within) for each in node]
        if within and isinstance(node, str) and FORWARD_REFERENCE.fullmatch(node):
            name = griffe.ExprName(node.strip("'"), within[-1].parent)
            return self.name(name, within) if self.find(name.canonical_path) else node
        if not isinstance(node, griffe.Expr):
            return node
        if isinstance(node, griffe.ExprName | griffe.ExprAttribute):
            return self.name(node, within)
        if isinstance(node, griffe.ExprSubscript) and node.canonical_name == "Annotated":
            return self.expression(node.slice.elements[0], within)
        copied = copy.copy(node)
        for part in dataclasses.fields(node):
            setattr(copied, part.name, self.expression(getattr(node, part.name), within))
        kinds = {str(each): each for each in alternatives(copied) if each != "..."}
        return functools.reduce(lambda a, b: griffe.ExprBinOp(a, "|", b), kinds.values())

    def name(self, node, within):
        """Return what stands for a name. A private marker for "not given" becomes `...`."""
        source = self.find(node.canonical_path)
        if source is None:
            return str(node) if node.canonical_path.startswith("ciel") else node
        if source.path in self.homes:
            module, _, name = self.homes[source.path].rpartition(".")
            return griffe.ExprName(name, module)
        kind = source if source.is_class else source.parent
        if kind.is_class and self.descends_from(kind, "Enum"):
            values = [each for each in own_attributes(kind.parent) if each.path in self.homes]
            names = [each.name for each in values if str(each.value).startswith(f"{kind.name}.")]
            return f"Literal[{', '.join(names)}]" if names and source is kind else "..."
        value = source.value if source.is_attribute else None
        if value is None or str(value).startswith(("TypeVar(", "ParamSpec(")) or source in within:
            return source.name
        return self.expression(value, (*within, source))

    def default(self, value):
        """Return a default as it is shown. One that only private code can name is `...`."""
        if is_call(value, FIELD_FUNCTIONS):
            options = keywords(value)
            factory = options.get("factory") or options.get("default_factory")
            if factory:
                return {"dict": "{}", "list": "[]"}.get(str(factory), "...")
            unnamed = (each for each in value.arguments if not isinstance(each, griffe.ExprKeyword))
            value = options.get("default", next(unnamed, None))
        shown = self.expression(value)
        is_private = str(shown).startswith(("_", "object(", "cast(", "attrs."))
        return "..." if is_private else shown

    def attribute(self, source):
        annotation, value = source.annotation, source.value
        init = written_init(source.parent)
        if init and init.lineno <= source.lineno <= init.endlineno:
            annotation, value = annotation or self.inferred_type(source, init), None
        elif source.parent.is_module and isinstance(value, griffe.ExprCall):
            annotation, value = annotation or value.function, None
        shown = griffe.Attribute(
            source.name, annotation=self.expression(annotation), value=self.default(value)
        )
        return dress(shown, source)

    def inferred_type(self, source, init):
        """Return the type of `self.name = ...`, if a class that it calls or a parameter tells."""
        values = getattr(source.value, "values", [source.value])
        if str(source.value) == source.name:
            assigned = re.search(rf"(?m)^ +{source.name} = (.*)", init.source)
            if not assigned and source.name in init.parameters:
                return init.parameters[source.name].annotation
            calls = re.findall(r"(\w+)\(", assigned[1]) if assigned else ()
            values = [griffe.ExprCall(griffe.ExprName(each, init.module), []) for each in calls]
        for value in values:
            called = isinstance(value, griffe.ExprCall) and self.find(value.canonical_path)
            if called and called.is_class:
                return value.function
        return None

    def function(self, source):
        parameters = []
        for each in source.parameters:
            if getattr(each.annotation, "canonical_name", None) == "Unpack":
                parameters += self.options(self.find(each.annotation.slice.canonical_path))
            elif not each.name.startswith("_"):
                parameters.append(
                    self.parameter(each.name, each.annotation, each.kind, each.default)
                )
        returns = self.expression(source.returns)
        for decorator in source.decorators:
            if manager := CONTEXT_MANAGERS.get(decorator.callable_path):
                returns = griffe.ExprSubscript(manager, returns.slice)
        shown = griffe.Function(
            source.name, parameters=griffe.Parameters(*parameters), returns=returns
        )
        # Overloads repeat every option, so they appear only where the function's own hints fail.
        if source.overloads and str(source.returns) == "Any":
            shown.overloads = [self.function(each) for each in source.overloads]
        return dress(shown, source)

    def parameter(self, name, annotation, kind, default):
        return griffe.Parameter(
            name, annotation=self.expression(annotation), kind=kind, default=self.default(default)
        )

    def options(self, typed_dict):
        """Return the keys of a `TypedDict` as keywords. Griffe's own extension skips its bases."""
        found = {}
        for kind in self.lineage(typed_dict):
            for key in own_attributes(kind):
                hint, is_required = key.annotation, str(kind.keywords.get("total")) != "False"
                if (wrapper := getattr(hint, "canonical_name", "")) in ("Required", "NotRequired"):
                    hint, is_required = hint.slice, wrapper == "Required"
                default = None if is_required else "..."
                found[key.name] = self.parameter(key.name, hint, KEYWORD, default)
        return list(found.values())

    def kind(self, source):
        """Return a class with its constructor, and with the members of its private bases."""
        lineage = self.lineage(source)
        found = [(each, self.find(each.canonical_path)) for each in source.bases]
        bases = [each for each, base in found if base is None or base.path in self.homes]
        shown = dress(griffe.Class(source.name, bases=self.expression(bases)), source)

        members = {}
        for kind in reversed(lineage):
            if kind is source or kind.path not in self.homes:
                for member in filter(is_shown, kind.members.values()):
                    members.setdefault(member.name, member)
        ordered = [self.attribute(each) for each in members.values() if each.is_attribute]
        ordered += [self.function(each) for each in members.values() if each.is_function]
        is_built = source.name not in self.not_built and not self.descends_from(source, "Protocol")
        if is_built and (init := self.constructor(lineage)) and len(init.parameters) > 1:
            ordered.append(init)
        fill(shown, ordered)
        return shown

    def constructor(self, lineage):
        is_model = self.descends_from(lineage[-1], "BaseModel")
        for kind in reversed(lineage):
            if init := written_init(kind):
                return self.function(init)
            if is_model or record_options(kind) is not None:
                fields = {each.name: each for each in self.fields(lineage, is_model)}
                ordered = sorted(fields.values(), key=lambda each: each.kind is KEYWORD)
                parameters = griffe.Parameters(griffe.Parameter("self"), *ordered)
                for each in parameters:
                    each.kind = each.kind or griffe.ParameterKind.positional_or_keyword
                return griffe.Function("__init__", parameters=parameters)
        return None

    def fields(self, lineage, is_model):
        """Yield the parameters that attrs, dataclasses or pydantic make of a class's fields."""
        for kind in lineage:
            of_class = {"kw_only": "True"} if is_model else record_options(kind)
            for field in own_attributes(kind) if of_class is not None else ():
                own = keywords(field.value) if is_call(field.value, FIELD_FUNCTIONS) else {}
                options = of_class | own
                name = str(options.get("alias", field.name.lstrip("_"))).strip("'")
                is_field = field.annotation and "instance-attribute" in field.labels
                if is_field and str(own.get("init")) != "False" and not name.startswith("_"):
                    place = KEYWORD if str(options.get("kw_only")) == "True" else None
                    yield self.parameter(name, field.annotation, place, field.value)


def public_modules(module):
    if module.exports:
        yield module
    for inner in module.members.values():
        if not inner.is_alias and inner.is_module and not inner.name.startswith("_"):
            yield from public_modules(inner)


def stated_home(source, module):
    """Return the module that `@public(...)` names, or else the one that exports it first."""
    for decorator in getattr(source, "decorators", ()):
        if decorator.callable_path.endswith(".public"):
            return decorator.value.arguments[0].strip("'")
    return module.path


def own_attributes(holder):
    """Griffe's `attributes` would add inherited and imported ones."""
    return [each for each in holder.members.values() if not each.is_alias and each.is_attribute]


def written_init(kind):
    """Return the `__init__` in a class's source. One that Griffe has made up has no line."""
    init = kind.members.get("__init__")
    return init if init and init.lineno else None


def record_options(kind):
    """Return the options of a class's attrs or dataclass decorator, or None if it has none."""
    for decorator in kind.decorators:
        if decorator.callable_path in RECORD_DECORATORS:
            return keywords(decorator.value)
    return None


def alternatives(node):
    """Return the members of a union, or else the expression alone."""
    if isinstance(node, griffe.ExprBinOp) and node.operator == "|":
        return [*alternatives(node.left), *alternatives(node.right)]
    return [node]


def is_call(value, paths):
    return isinstance(value, griffe.ExprCall) and value.canonical_path in paths


def keywords(call):
    arguments = getattr(call, "arguments", ())
    return {each.name: each.value for each in arguments if isinstance(each, griffe.ExprKeyword)}


def is_shown(member):
    is_hidden = member.name.startswith(("_", "ciel_")) or member.name == "model_config"
    return not member.is_alias and (member.name in SPECIAL_METHODS or not is_hidden)


def describe(shown, text):
    shown.docstring = griffe.Docstring(
        text, parent=shown, parser="google", parser_options={"warn_missing_types": False}
    )


def dress(shown, source):
    shown.labels = source.labels & SHOWN_LABELS
    if source.docstring:
        describe(shown, source.docstring.value)
    return shown


def fill(holder, members):
    """Put members into a module or class. mkdocstrings orders them by their line numbers."""
    for name, old in list(holder.members.items()):
        if not old.is_alias and not old.is_module:
            del holder.members[name]
    for place, member in enumerate(members, 1):
        member.lineno = member.endlineno = place
        member.parent = holder
        holder.members[member.name] = member
        for overload in member.overloads or () if member.is_function else ():
            overload.parent = holder
