"""Times opening a store of many clips. It has a complete catalog, but no frames.

python tests/benchmarks/large_store.py --clips 3000000
"""

import argparse
import tempfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vidray.inspection import summarise
from vidray.store import Store
from vidray.store.shards import SHARD_SCHEMA, get_shard_file
from vidray.store.staging import commit_source, stage_source
from vidray.store.tables import MEMBER_SCHEMA, OUTCOME_SCHEMA, STORED_SAMPLE_SCHEMA
from vidray.store.writer import open_writer


def create_table(schema, row_count, **columns):
    """Return a table of `schema` in which columns absent from `columns` are null."""
    return pa.table(
        [columns.get(field.name, pa.nulls(row_count, field.type)) for field in schema],
        schema=schema,
    )


def create_store(directory, row_count):
    random_hashes = pa.array(
        np.random.default_rng(0).integers(2**63, size=row_count, dtype=np.uint64)
    )
    clip_ids = pc.binary_join_element_wise("videos/", random_hashes.cast("string"), ".mp4", "")
    sample_values = {
        "kind": "caption",
        "split": "train",
        "text": "a dog runs in a park",
        "benchmark": "",
    }
    clip_values = {
        "shard": "0",
        "duration": 9.0,
        "is_image": False,
        "count_frames": 32,
        "fps_frames": 9,
    }
    columns = {
        name: pa.repeat(value, row_count) for name, value in (sample_values | clip_values).items()
    }
    columns |= {
        "id": clip_ids,
        "clip": clip_ids,
        "place": random_hashes,
        "stamp": random_hashes,
        "content": random_hashes,
    }
    sample_table, member_table, outcome_table = (
        create_table(schema, row_count, **columns)
        for schema in (STORED_SAMPLE_SCHEMA, MEMBER_SCHEMA, OUTCOME_SCHEMA)
    )
    with open_writer(directory) as writer:
        commit_source(
            writer,
            stage_source(writer, "large", "large", [sample_table]),
            member_table,
            outcome_table,
        )
        writer.files.write_table(get_shard_file("0"), SHARD_SCHEMA.empty_table())
    return clip_ids[row_count // 2].as_py()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=3_000_000)
    with tempfile.TemporaryDirectory() as directory:
        clip_id = create_store(directory, parser.parse_args().clips)
        operations = {
            "open and find a clip": lambda store: store.frame_count(clip_id, "fps"),
            "open and list the samples": Store.samples,
            "open and summarise": summarise,
        }
        for operation_name, operation in operations.items():
            start_time = time.process_time()
            operation(Store.open(directory))
            print(f"{operation_name}: {time.process_time() - start_time:.3f} s of CPU time")


if __name__ == "__main__":
    main()
