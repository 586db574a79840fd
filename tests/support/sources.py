"""Reading a source into plain rows."""

import io
import tarfile

from vidray.datasets import open_source
from vidray.datasets.columns import SOURCE_SCHEMA


def read_source(source, **options):
    options = {name: str(value) for name, value in options.items()}
    batches = list(open_source(str(source), **options).batches())
    assert all(batch.schema == SOURCE_SCHEMA for batch in batches)
    rows = [row for batch in batches for row in batch.to_pylist()]
    sample_ids = [row["id"] for row in rows if row["kind"]]
    assert len(sample_ids) == len(set(sample_ids))
    return rows


def build_tar_shard(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as shard:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            shard.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def select_fields(rows, *field_names):
    """Return a tuple of `field_names` for each of `rows`, or the value if there is one name."""
    selected_values = [tuple(row[name] for name in field_names) for row in rows]
    return selected_values if len(field_names) > 1 else [value for (value,) in selected_values]
