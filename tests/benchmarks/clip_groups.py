"""The rules by which benchmarks form long videos from short clips."""

import math

import numpy as np

MIN_WORDS = 7
"""A question with fewer than `MIN_WORDS` words, such as "who is talking?", matches many clips of
a long video."""


def group_clips(clips, min_seconds, seed=0):
    """Shuffle `clips` into groups that last at least `min_seconds`, and drop the remainder."""
    clip_group = []
    for clip_index in np.random.default_rng(seed).permutation(len(clips)):
        clip_group.append(clips[clip_index])
        if sum(math.ceil(clip["duration"]) for clip in clip_group) >= min_seconds:
            yield clip_group
            clip_group = []
