import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vidray_pipelines.ingest.plan import compute_task_lengths


@given(st.lists(st.integers(1, 10**10), min_size=1, max_size=300), st.integers(1, 64))
def test_task_lengths_cover_every_clip_once(work_bytes, worker_count):
    task_lengths = list(compute_task_lengths(np.array(work_bytes), worker_count))
    assert sum(task_lengths) == len(work_bytes)
    assert 1 <= min(task_lengths) <= max(task_lengths) <= 64
