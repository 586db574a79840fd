from hypothesis import given, settings
from hypothesis import strategies as st

from vidray.datasets.clip_ids import format_clip_id, parse_clip_id

SECONDS = st.none() | st.builds(
    lambda digits, exponent: float(f"{digits}e{exponent}"),
    st.integers(1, 999_999),
    st.integers(-9, 7),
)


@settings(derandomize=True)
@given(st.text("a/#t=,.05 ").map(lambda stem: f"{stem}.mp4"), SECONDS, SECONDS)
def test_parse_clip_id_inverts_format_clip_id(path, start, end):
    assert parse_clip_id(format_clip_id(path, start, end)) == (path, start, end)
