"""Writes each video's `count` and `fps` views as JPEGs: `DIRECTORY OUTPUT SETTINGS`.

It uses Ray Data and decord.
"""

import json
import sys
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import ray.data
import simplejpeg
from decord import VideoReader

from vidray_pipelines.cluster import connect_to_cluster, count_local_cores

BLOCKS_PER_CORE = 8


def compute_output_size(path, short_side):
    """Return the square-pixel frame size within `short_side`, for decord's fast built-in resize."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        frame_size = {
            "width": stream.width * (stream.sample_aspect_ratio or 1),
            "height": stream.height,
        }
    scale = min(1, short_side / min(frame_size.values()))
    return {side: 2 * round(length * scale / 2) for side, length in frame_size.items()}


def decode_video(path, count, fps, short_side, quality):
    reader = VideoReader(path, num_threads=1, **compute_output_size(path, short_side))
    frame_rate = reader.get_avg_fps()
    slot_count = max(1, int(len(reader) / frame_rate * fps + 0.5))
    indices_by_view = {
        "count": ((np.arange(count) + 0.5) * len(reader) / count).astype(int),
        "fps": np.minimum((np.arange(slot_count) + 0.5) * frame_rate / fps, len(reader) - 1).astype(
            int
        ),
    }
    requested_indices = np.union1d(*indices_by_view.values())
    jpegs = [
        simplejpeg.encode_jpeg(frame, quality, colorsubsampling="420", fastdct=False)
        for frame in reader.get_batch(requested_indices.tolist()).asnumpy()
    ]
    view_indices = {
        view_name: requested_indices.searchsorted(frame_indices).tolist()
        for view_name, frame_indices in indices_by_view.items()
    }
    return {
        "id": Path(path).name,
        "jpegs": jpegs,
        "seconds": (requested_indices / frame_rate).tolist(),
        **view_indices,
    }


def main(directory, output_directory, settings):
    settings, paths = json.loads(settings), sorted(map(str, Path(directory).iterdir()))

    def decode_batch(batch):
        return pa.Table.from_pylist([decode_video(path, **settings) for path in batch["item"]])

    connect_to_cluster()
    block_count = min(len(paths), max(BLOCKS_PER_CORE * count_local_cores(), len(paths) // 64))
    # JPEGs are unique and incompressible, so disable Parquet's dictionary and compression.
    ray.data.from_items(paths, override_num_blocks=block_count).map_batches(
        decode_batch, batch_size=None
    ).write_parquet(
        output_directory, compression="none", use_dictionary=False, write_statistics=False
    )
    print("{}")


if __name__ == "__main__":
    main(*sys.argv[1:])
