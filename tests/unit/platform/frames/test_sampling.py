import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vidray.errors import DecodeError, VidrayError
from vidray.frames.sampling import FrameSampler, Timeline, Trim


@pytest.mark.parametrize(
    ("duration", "fps", "slot_count"),
    [(6, 1, 6), (6.49, 1, 6), (6.5, 1, 7), (0.04, 1, 1), (0, 1, 1), (3, 0.5, 2), (0.35, 10, 4)],
)
def test_sampler_drops_last_slot_shorter_than_half(duration, fps, slot_count):
    assert len(FrameSampler(fps=fps).compute_boundaries(0, duration)) == slot_count + 1


@given(
    frames=st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9)), min_size=1, max_size=60),
    count=st.integers(1, 40),
)
def test_sampler_matches_integer_brute_force(frames, count):
    durations, decode_costs = np.array(frames).T
    end_ticks = np.cumsum(durations)
    start_ticks, total_ticks = end_ticks - durations, end_ticks[-1]
    timeline = Timeline(start_ticks / 30, decode_costs, total_ticks / 30)
    default_indices = FrameSampler(count=count).select_frames(timeline, 0, timeline.duration)
    exact_indices = FrameSampler(count=count, is_exact=True).select_frames(
        timeline, 0, timeline.duration
    )
    for slot in range(count):
        midpoint = (2 * slot + 1) * total_ticks
        assert (
            2 * count * start_ticks[exact_indices[slot]]
            <= midpoint
            < 2 * count * end_ticks[exact_indices[slot]]
        )
        candidate_indices = [
            i
            for i, start_tick in enumerate(start_ticks)
            if start_tick * count // total_ticks == slot
        ]
        assert default_indices[slot] == min(
            candidate_indices, key=decode_costs.__getitem__, default=exact_indices[slot]
        )


@pytest.mark.parametrize(
    "options",
    [{"fps": 1, "count": 2}]
    + [{"fps": fps} for fps in (0, -1, float("nan"), float("inf"), "1")]
    + [{"count": count} for count in (0, -3, 2.5, True, 10**9)],
)
def test_sampler_error_names_invalid_option(options):
    with pytest.raises(VidrayError, match=next(iter(options))):
        FrameSampler(**options)


def test_sampler_rejects_excessive_fps():
    with pytest.raises(VidrayError, match="fps"):
        FrameSampler(fps=1e300).compute_boundaries(0, 10)


@pytest.mark.parametrize(
    ("start_seconds", "end_seconds"), [(-1, None), (3, 3), (None, 0), (np.nan, 1), (5, None)]
)
def test_trim_rejects_empty_range(start_seconds, end_seconds):
    with pytest.raises(DecodeError, match=r"^bad trim: "):
        Trim(start_seconds, end_seconds).resolve_bounds(5.0)
