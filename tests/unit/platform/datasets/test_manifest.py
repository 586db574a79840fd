import csv
import gzip
import io
import json
import re
import tracemalloc

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.sources import read_source, select_fields
from vidray.datasets import manifest, open_source
from vidray.datasets.tables import Row
from vidray.errors import DatasetError
from vidray.storage import locations

MANIFEST_TEXT = 'video,question,answer,split\n007,"Who, then?",NA,train\n7,Which café?,None,val\n'
EXPECTED_ROWS = [("007", "Who, then?", ["NA"], "train"), ("7", "Which café?", ["None"], "val")]


@pytest.fixture
def manifest_reader(tmp_path):
    def read_manifest_text(text, file_name="labels.csv"):
        (tmp_path / file_name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_source(tmp_path / file_name)

    return read_manifest_text


@pytest.mark.parametrize(
    "manifest_text",
    [
        MANIFEST_TEXT,
        "\ufeff" + MANIFEST_TEXT,
        MANIFEST_TEXT.replace("\n", "\r\n"),
        MANIFEST_TEXT.replace("\n", "\r"),
        MANIFEST_TEXT.replace("\n", "\n\n,,,\n  \n"),
        MANIFEST_TEXT.replace("\n", ",\n"),
        MANIFEST_TEXT.replace("video,question,answer", " Video , QUESTION,Answer "),
        MANIFEST_TEXT.replace("val\n", "Validation\n").replace("train", ""),
        MANIFEST_TEXT.replace("é", "e\u0301").replace("Which ", "Which\xa0"),
        "Our questions, 2024\n\n" + MANIFEST_TEXT,
        MANIFEST_TEXT.replace("\n7,", "\nvideo,question,answer,split\n7,"),
        "sep=;\nvideo;question;answer;split\n007;Who, then?;NA;train\n7;Which café?;None;val\n",
        "split\tanswer\tquestion\tvideo\tnote\ntrain\tNA\tWho, then?\t007\t\ndev\tNone\tWhich café?\t7\tx",  # noqa: E501
    ],
)
def test_manifest_is_independent_of_csv_dialect(manifest_reader, manifest_text):
    rows = manifest_reader(manifest_text)
    assert select_fields(rows, "clip", "text", "answers", "split") == EXPECTED_ROWS
    assert select_fields(rows, "id") == ["labels.csv:1", "labels.csv:2"]


@pytest.mark.parametrize("file_format", ["csv", "csv.gz", "tsv", "jsonl", "json", "parquet"])
def test_manifest_reads_pandas_output(tmp_path, file_format):
    dataframe = pd.DataFrame(
        {
            "video": ["a/x.mp4", "b/x.mp4"],
            "question": ['Is it "it\'s"?', "How many?"],
            "answer": ["no", "2"],
            "options": [["yes, it's", "no"], None],
            "start": [1.5, None],
        }
    )
    path = tmp_path / f"labels.{file_format}"
    if file_format == "parquet":
        dataframe.to_parquet(path)
    elif "json" in file_format:
        dataframe.to_json(path, orient="records", lines=file_format == "jsonl")
    else:
        dataframe.to_csv(path, sep="\t" if file_format == "tsv" else ",")
    assert select_fields(read_source(path), "clip", "kind", "text", "answers", "options") == [
        ("a/x.mp4#t=1.5", "choice", 'Is it "it\'s"?', ["no"], ["yes, it's", "no"]),
        ("b/x.mp4", "qa", "How many?", ["2"], []),
    ]


@settings(max_examples=60)
@given(
    st.lists(st.text("ab é,;|\t\n\"'#\\", min_size=1).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_manifest_round_trips_captions_through_csv_writer(
    tmp_path_factory, captions, delimiter, quoting
):
    if delimiter == "\t":
        captions = [caption.replace("\n", " ") for caption in captions]
    csv_buffer = io.StringIO()
    writer = csv.writer(csv_buffer, delimiter=delimiter, quoting=quoting)
    writer.writerows([("video", "caption"), *(("x.mp4", caption) for caption in captions)])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(csv_buffer.getvalue().encode())
    assert select_fields(read_source(path), "text") == [caption.strip() for caption in captions]


def test_manifest_preserves_unbalanced_quotes_in_tsv(manifest_reader):
    captions = ['"Go" she said', '"never closed', 'a 5" disk"']
    rows = manifest_reader(
        "video\tcaption\n" + "".join(f"x.mp4\t{text}\n" for text in captions), "m.tsv"
    )
    assert select_fields(rows, "text") == captions


def test_manifest_preserves_json_number_text(manifest_reader):
    rows = manifest_reader(
        '{"Video": 7, "question": "Price?", "answer": 1.50}\n'
        '{"video": "x", "question": "Open?", "answer": [true, "yes"], "caption": ["a", 1e3]}',
        "m.jsonl",
    )
    assert select_fields(rows, "clip", "text", "answers") == [
        ("7", "Price?", ["1.50"]),
        ("x", "a", []),
        ("x", "1e3", []),
        ("x", "Open?", ["true", "yes"]),
    ]


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("video", {"video": "caf\udce9.mp4"}),
        ("caption", {"caption": ["a", "b \ud83d"]}),
        ("split", {"caption": "a", "split": "\ud83d"}),
        ("question", {"question": "\ude00\ud83d", "answer": "a"}),
        ("answer", {"question": "q", "answer": "\ud83d"}),
        ("options", {"question": "q", "answer": "a", "options": json.dumps(["a", "\ud83d"])}),
    ],
)
def test_manifest_reports_line_of_lone_surrogate(manifest_reader, column, values):
    text = '{"video": "a.mp4"}\n' + json.dumps({"video": "b.mp4"} | values)
    with pytest.raises(DatasetError, match=f"m.jsonl, line 2: `{column}` has the lone surrogate"):
        manifest_reader(text, "m.jsonl")


def test_manifest_accepts_surrogate_pair_and_ignored_column(manifest_reader):
    row = {"video": "a.mp4", "caption": "\U0001f600", "notes": "\ud83d"}
    assert select_fields(manifest_reader(json.dumps(row), "m.jsonl"), "text") == ["\U0001f600"]


def test_manifest_resolves_paths_relative_to_its_directory(manifest_reader, tmp_path):
    rows = manifest_reader("video\n./v//a.mp4\nv\\a.mp4\n../b.mp4\n/data/c.mp4\n")
    assert select_fields(rows, "clip", "uri", "kind") == [
        ("v/a.mp4", str(tmp_path / "v/a.mp4"), None),
        ("v/a.mp4", str(tmp_path / "v/a.mp4"), None),
        ("../b.mp4", str(tmp_path.parent / "b.mp4"), None),
        ("/data/c.mp4", "/data/c.mp4", None),
    ]


def test_manifest_accepts_only_http_urls(manifest_reader):
    urls = ["https://a.test/x.mp4?s=1", "HTTP://a.test/x", "file:///x.mp4", "s3://b/x", "ftp://a/x"]
    rows = manifest_reader("\n".join(["video", *urls]))
    assert select_fields(rows, "uri") == select_fields(rows, "clip") == urls
    assert [bool(row["problem"]) for row in rows] == [False, False, True, True, True]


def test_s3_manifest_rows_cannot_override_endpoint(monkeypatch):
    videos = ["v/a b.mp4", "s3://other/b.mp4?endpoint_override=x", "/c.mp4", "s3://k:s@other/d"]
    rows = [Row("m.csv", 2, {"video": video}) for video in videos]
    monkeypatch.setattr(manifest, "read_rows", lambda *_: rows)
    query_string = "?endpoint_override=127.0.0.1:1"
    relative_entry, other_bucket_entry, local_entry, credentials_entry = manifest.read_manifest(
        f"s3://bucket/set/m.csv{query_string}"
    )
    assert relative_entry.uri == f"s3://bucket/set/v/a%20b.mp4{query_string}"
    assert other_bucket_entry.uri == f"s3://other/b.mp4%3Fendpoint_override%3Dx{query_string}"
    assert local_entry.problem and credentials_entry.problem


def test_manifest_includes_trim_in_clip_id(manifest_reader):
    rows = manifest_reader("video;start;end\nx;1,5;0:01:15.5\nx;0;\nx;;2\nx;0.0;2.0\n")
    assert select_fields(rows, "clip", "start", "end") == [
        ("x#t=1.5,75.5", 1.5, 75.5),
        ("x", None, None),
        ("x#t=0,2", None, 2),
        ("x#t=0,2", None, 2),
    ]


@pytest.mark.parametrize("start_text", ["1,250.5", "1.250,5", "1 250,5", "1\xa0250.5"])
def test_manifest_accepts_unambiguous_thousands_separator(manifest_reader, start_text):
    assert manifest_reader(f"video;start\nx;{start_text}\n")[0]["start"] == 1250.5


@pytest.mark.parametrize(
    ("file_name", "text", "expected_message"),
    [
        ("m.csv", "", "it is empty"),
        ("m.csv", "video,caption\n", "at least one row"),
        ("m.csv", "path,caption\nx,a\n", "column `video`: it begins with 'path,caption'"),
        ("m.csv", "video,captions\nx,a\n", "Rename it to `caption`"),
        ("m.csv", "video,text\nx,a\n", "Rename it to `caption`"),
        ("m.csv", "video,start_time\nx,1\n", "Rename it to `start`"),
        ("m.csv", "video,question,answer,choices\nx,Who?,a,a|b\n", "Rename it to `options`"),
        ("m.csv", "video,subset\nx,test\n", "Rename it to `split`"),
        ("m.csv", "video,stop_time\nx,1\n", "Rename it to `end`"),
        ("m.csv", "video,caption,Caption\nx,a,b\n", "repeats caption"),
        ("m.csv", 'video,caption\nx,"a\nb"\n\ny,a, b\n', "line 5: expected 2 cells"),
        ("m.csv", 'video,caption\nx,a\ny,"open\nz,b\n', "line 3: a quote"),
        ("m.csv", "video,caption\n,a\n", "line 2: `video` is missing"),
        ("m.csv", "video,question\nx,Who?\n", "line 2: `answer` is missing"),
        ("m.csv", "video,question,answer,options\nx,Who?,1,a|b\n", "not among the options"),
        ("m.csv", "video,question,answer,options\nx,Who?,a,a b\n", "two or more"),
        ("m.csv", "video,start,end\nx,5,5\n", "must be later"),
        ("m.csv", "video,start\nx,-1\n", "Write seconds"),
        ("m.csv", "video;start\nx;1,250,5\n", "Write seconds"),
        ("m.csv", "video;start\nx;1,250\n", "could be 1.250 or 1250"),
        ("m.csv", MANIFEST_TEXT.encode("cp1252"), "Save it as UTF-8"),
        ("m.csv", MANIFEST_TEXT.encode("utf-16"), "Save it as UTF-8"),
        ("m.csv.gz", gzip.compress(MANIFEST_TEXT.encode(), mtime=0)[:30], "Cannot read"),
        ("m.jsonl", '{"video": "x"}\n{"video": \n', "line 2: not valid JSON"),
        ("m.jsonl", '{"video": "x", "video": "y"}\n', "appears twice"),
        ("m.jsonl", json.dumps({"video": {"path": "x"}}), "must be text"),
        ("m.parquet", "video\nx\n", "Cannot read"),
        ("m.xlsx", "PK", "saved as .csv"),
    ],
)
def test_manifest_error_names_file_and_cause(manifest_reader, file_name, text, expected_message):
    with pytest.raises(DatasetError, match=re.escape(expected_message)) as error:
        manifest_reader(text, file_name)
    assert file_name in str(error.value)


def test_manifest_memory_is_independent_of_row_count(tmp_path, monkeypatch):
    monkeypatch.setattr("vidray.datasets.source.BATCH_SIZE", 500)

    def measure_peak_bytes(row_count):
        path = tmp_path / "long.csv"
        path.write_text(
            "video,caption\n" + "".join(f"{index}.mp4,clip {index}\n" for index in range(row_count))
        )
        tracemalloc.start()
        try:
            assert sum(map(len, open_source(str(path)).batches())) == row_count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(6000) < 1.2 * measure_peak_bytes(3000)


def test_source_name_is_equal_for_equivalent_paths(tmp_path, monkeypatch):
    (tmp_path / "m 1.csv").write_text(MANIFEST_TEXT)
    monkeypatch.chdir(tmp_path)
    equivalent_paths = ["m 1.csv", "./x/../m 1.csv", (tmp_path / "m 1.csv").as_uri()]
    assert {open_source(path).name for path in equivalent_paths} == {
        locations.resolve_location("m 1.csv")
    }


def test_symlinked_manifest_uses_link_name_and_directory(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/5f0c").write_bytes(gzip.compress(MANIFEST_TEXT.encode(), mtime=0))
    (tmp_path / "m.csv.gz").symlink_to("blobs/5f0c")
    rows = read_source(tmp_path / "m.csv.gz")
    assert select_fields(rows, "id", "uri")[0] == ("m.csv.gz:1", str(tmp_path / "007"))


def test_manifest_clip_id_excludes_credentials(tmp_path):
    (tmp_path / "m.csv").write_text("video,caption\nhttps://me:secret@example.org/a.mp4,x\n")
    [entry] = open_source(str(tmp_path / "m.csv")).read_entries()
    assert entry.clip == "https://example.org/a.mp4"
