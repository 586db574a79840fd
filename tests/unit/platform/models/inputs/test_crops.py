import numpy as np

from support.violet import RandomFrameSource
from vidray.models.inputs.crops import compute_strided_indices, compute_uniform_indices, crop_clips


class StaticFrameSource(RandomFrameSource):
    """Returns a clip's first frame for every index."""

    def frames(self, clip, view, positions):
        return super().frames(clip, view, [0] * len(positions))


def test_frame_indices_match_paper():
    assert compute_uniform_indices(32, 5) == [0, 8, 16, 23, 31]
    samplings = compute_strided_indices(32, 5)
    assert len(samplings) == 7
    assert (samplings[0], samplings[6]) == ([0, 7, 14, 21, 28], [6, 12, 18, 25, 31])
    assert compute_uniform_indices(1, 5) == compute_strided_indices(1, 5)[0] == [0] * 5


def test_crop_clips_draws_one_offset_per_clip_when_seeded():
    crops = crop_clips(StaticFrameSource(), ["1"] * 6, 3, 32, seed=0)
    assert (crops.pixels == crops.pixels[:, :1]).all()
    assert len(np.unique(crops.pixels, axis=0)) > 3


def test_crop_clips_deduplicates_clips_without_seed():
    crops = crop_clips(RandomFrameSource(), ["1", "2", "1"], 3, 32, seed=None)
    assert (len(crops.pixels), crops.row_indices) == (2, [0, 1, 0])
