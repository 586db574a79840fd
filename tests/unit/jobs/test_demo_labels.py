import json

from vidray import read_frames
from vidray.datasets import open_source
from vidray_jobs.demo.labels import read_sample_rows


def test_demo_manifest_has_real_clips_in_every_split(tmp_path):
    manifest_path = tmp_path / "manifest.jsonl"
    manifest_path.write_text("".join(f"{json.dumps(row)}\n" for row in read_sample_rows()))
    rows = [row for batch in open_source(str(manifest_path)).batches() for row in batch.to_pylist()]
    assert len(rows) == len(read_sample_rows())
    assert {(row["kind"], row["split"]) for row in rows} == {
        *(("qa", split) for split in ("train", "val", "test")),
        ("caption", "test"),
    }
    frame_counts = [len(read_frames(uri, fps=1).seconds) for uri in {row["uri"] for row in rows}]
    assert sorted(frame_counts) == [4, 5, 10]
