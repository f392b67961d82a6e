"""The checks of an untrusted schema that are safe to make on the host's event loop.

The work of validation is the size of the arguments times the number of rules for each value. So
only a few rules may apply to one value, and fewer to the items of a list. The server checks the
rest. The schema that comes in is already bounded, and has no `$ref` and no pattern.
"""

from ciel_openapi._reading.schemas import Schema

_RULES = 64
_RULES_IN_A_LIST = 8
_QUICK_KEYWORDS = (
    *("type", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems"),
)


def quick_checks(schema: Schema, rules: int = _RULES) -> Schema:
    """Return a schema that accepts all that the given one does."""
    kept = {key: schema[key] for key in _QUICK_KEYWORDS if key in schema}
    if schema.get("format") == "password":  # It checks nothing, but the core masks by it.
        kept["format"] = "password"
    for key in ("enum", "const"):
        if key in schema and len(str(schema[key])) <= 100 * rules:
            kept[key] = schema[key]
    if "required" in schema:  # Each missing name is an error of its own, which is slow to build.
        kept["required"] = schema["required"][: rules if rules == _RULES else rules // 4]
    if "items" in schema and "prefixItems" not in schema:
        kept["items"] = quick_checks(schema["items"], min(rules, _RULES_IN_A_LIST))
    properties = schema.get("properties", {})
    others = schema.get("additionalProperties")
    if "properties" in schema and len(properties) <= 30 * rules:
        kept["properties"] = {name: quick_checks(each, rules) for name, each in properties.items()}
        if isinstance(others, bool | dict):
            kept["additionalProperties"] = others is not False
    if isinstance(others, dict) and others.get("format") == "password":
        kept["additionalProperties"] = {"format": "password"}
    share = (rules - 1) // max(len(schema.get("allOf", ())) + len(schema.get("anyOf", ())), 1)
    for key in ("allOf", "anyOf"):
        if key in schema and share:
            kept[key] = [quick_checks(branch, share) for branch in schema[key]]
    return kept
