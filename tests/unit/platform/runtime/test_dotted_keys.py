from hypothesis import given
from hypothesis import strategies as st

from vidray.runtime.dotted_keys import flatten_settings, nest_settings

KEYS = st.sampled_from("abc")
VALUES = st.recursive(st.booleans(), lambda values: st.dictionaries(KEYS, values), max_leaves=4)


@given(st.dictionaries(KEYS, VALUES))
def test_nest_settings_inverts_flatten_settings(settings):
    assert nest_settings(flatten_settings(settings)) == settings
