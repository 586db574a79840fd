"""The Arrow schemas of samples and of dataset readers' output."""

import pyarrow as pa

SAMPLE_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("clip", pa.string()),
        ("kind", pa.string()),
        ("split", pa.string()),
        ("text", pa.string()),
        ("answers", pa.list_(pa.string())),
        ("options", pa.list_(pa.string())),
        ("group", pa.string()),
        ("benchmark", pa.string()),
    ]
)

# One row per sample, with its clip's location. A clip without labels is one row in which all
# sample fields except `clip` are null.
SOURCE_SCHEMA = pa.schema(
    [
        *SAMPLE_SCHEMA,
        # An absolute path, a `pyarrow.fs` URI or an http(s) URL.
        ("uri", pa.string()),
        # The clip's trim in seconds; null is the start or end of the file.
        ("start", pa.float64()),
        ("end", pa.float64()),
        # The clip's byte range in `uri` if it is a member of a tar shard; otherwise null.
        ("offset", pa.int64()),
        ("size", pa.int64()),
        # The rejection reason if the reader found that the clip cannot be ingested, or null.
        ("problem", pa.string()),
    ]
)
