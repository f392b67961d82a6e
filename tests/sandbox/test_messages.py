"""Whatever a worker sends is read or refused. A real worker for each case would take minutes."""

import json
from contextlib import suppress

from hypothesis import example, given
from hypothesis import strategies as st

from ciel_sandbox._isolation.messages import BrokenMessage, decode
from ciel_sandbox._isolation.schemas import check_schema

_TEXT = "kind reply nested secret id data raised listing tools $ref # #/a #/a/0 a anyOf properties"
WORDS = st.sampled_from(_TEXT.split())
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)


@given(st.binary() | VALUES.map(lambda value: json.dumps(value).encode()))
@example(b"[" * 100_000)
def test_any_line(line):
    with suppress(BrokenMessage):
        decode(line)


@given(st.dictionaries(WORDS, VALUES, max_size=4))
def test_any_schema(schema):
    with suppress(ValueError):
        check_schema(schema)


def test_commas_in_a_long_text_are_not_counted_as_values():
    text = '\\",[' * 1_200_000
    assert decode(json.dumps({"kind": "reply", "id": 1, "data": text}).encode()).data == text
