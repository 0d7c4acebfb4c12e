"""Stored JSON is read exactly as the standard library reads it."""

import json

from hypothesis import example, given
from hypothesis import strategies as st

from mistral_sched.records import Secret
from mistral_sched.typed.values import from_text, to_text

texts = st.text(st.characters())
scalars = st.none() | st.booleans() | st.integers() | texts
scalars |= st.floats(allow_nan=False, allow_infinity=False)


@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner)))
@example([10**400, -(2**63) - 1, 2**64, -0.0, 1e22, 5e-324, "\0"])
@example({"\ud800": "\udc00"})
def test_any_value(value):
    text = to_text(value)

    assert repr(from_text(text)) == repr(from_text(Secret(text))) == repr(json.loads(text))
