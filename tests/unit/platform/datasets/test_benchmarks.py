import json

import pytest

from support.sources import read_source, select_fields
from vidray.datasets import open_source
from vidray.errors import DatasetError

LSMDC_TIMES = "\t".join(["00.00.01.000"] * 4)
LSMDC_CLIP_ID = "0001_A_Film_00.00.01.000-00.00.03.500"


@pytest.fixture
def dataset_reader(tmp_path):
    """A function that writes `files` and reads them as `dataset`. Videos are empty stub files."""

    def read_dataset(dataset, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text))
        return read_source(tmp_path, dataset=dataset)

    return read_dataset


def create_video_info(splits):
    return {
        "videos": [{"video_id": video_id, "split": split} for video_id, split in splits.items()],
        "sentences": [
            {"sen_id": index, "video_id": video_id, "caption": f"about {video_id}"}
            for index, video_id in enumerate(splits)
        ],
    }


def test_msrvtt_9k_train_split_includes_captions_of_all_splits(dataset_reader):
    files = {
        "MSRVTT_train.9k.csv": "video_id\nvideo0\nvideo6513\nvideo7010\n",
        "MSRVTT_JSFUSION_test.csv": "key,vid_key,video_id,sentence\nret0,msr7011,video7011,a\n",
        "test_videodatainfo.json": create_video_info({"video7010": "test", "video7011": "test"}),
    }
    with pytest.raises(DatasetError, match=r"msrvtt-1ka needs train_val_videodatainfo\.json"):
        dataset_reader("msrvtt", files)
    splits = {"video0": "train", "video6513": "validate"}
    rows = dataset_reader("msrvtt", {"train_val_videodatainfo.json": create_video_info(splits)})
    assert sorted(select_fields(rows, "benchmark", "clip", "split")) == [
        ("msrvtt-1ka", "video0", "train"),
        ("msrvtt-1ka", "video6513", "train"),
        ("msrvtt-1ka", "video7010", "train"),
        ("msrvtt-1ka", "video7011", "test"),
        ("msrvtt-caption", "video0", "train"),
        ("msrvtt-caption", "video6513", "val"),
        ("msrvtt-caption", "video7010", "test"),
        ("msrvtt-caption", "video7011", "test"),
    ]


def test_msrvtt_accepts_numeric_and_prefixed_video_ids(dataset_reader):
    questions = [
        {"video_id": video_id, "question": "?", "answer": "a"} for video_id in (7, 7.0, "video7")
    ]
    assert (
        select_fields(dataset_reader("msrvtt", {"val_qa.json": questions}), "clip")
        == ["video7"] * 3
    )


def test_dataset_matches_videos_only_by_unique_stem(dataset_reader, tmp_path):
    questions = [
        {"id": index, "video_id": index, "question": "who?", "answer": "man"} for index in range(3)
    ]
    video_paths = ["all/video0.avi.mp4", "all/video0.jpg", "all/video1.mp4", "small/video1.mp4"]
    unique_row, ambiguous_row, missing_row = dataset_reader(
        "msrvtt", {"val_qa.json": questions} | dict.fromkeys(video_paths, "")
    )
    assert (unique_row["uri"], unique_row["problem"]) == (str(tmp_path / video_paths[0]), None)
    assert "all/video1.mp4, small/video1.mp4" in ambiguous_row["problem"]
    assert "missing" in missing_row["problem"]


@pytest.mark.parametrize(
    "caption_files",
    [
        {"AllVideoDescriptions.txt": "# A comment\n\n-a_b_1_2 a cat\nc_3_4 a dog\n"},
        {
            "video_corpus.csv": "VideoID,Start,End,Language,Description\n-a_b,1,2,English,a cat\n"
            "-a_b,1,2,German,Katze\nc,3,4,English,\nc,3,4,English,a dog\n"
        },
        {
            "sents_train_lc_nopunc.txt": "vid1200\ta cat\n",
            "sents_test_lc_nopunc.txt": "vid1301\ta dog\n",
            "AllVideoDescriptions.txt": "c_3_4 the same captions again\n",
        },
    ],
)
def test_msvd_caption_formats_give_same_samples(dataset_reader, caption_files):
    rows = dataset_reader(
        "msvd", caption_files | {"youtube_mapping.txt": "-a_b_1_2 vid1200\r\nc_3_4 vid1301\r\n"}
    )
    assert select_fields(rows, "clip", "text", "split") == [
        ("-a_b_1_2", "a cat", "train"),
        ("c_3_4", "a dog", "test"),
    ]


def test_dataset_lists_missing_annotation_files(dataset_reader, tmp_path):
    files = {"youtube_mapping.txt": "c_3_4 vid1\n", "sents_val_lc_nopunc.txt": "vid1\ta dog\n"}
    dataset_reader("msvd", files)
    question_files = ["train_qa.json", "val_qa.json", "test_qa.json"]
    caption_files = ["sents_train_lc_nopunc.txt", "sents_test_lc_nopunc.txt"]
    assert open_source(str(tmp_path), dataset="msvd").absent_files == caption_files + question_files
    (tmp_path / "sents_val_lc_nopunc.txt").unlink()
    dataset_reader("msvd", {"AllVideoDescriptions.txt": "c_3_4 a dog\n"})
    assert open_source(str(tmp_path), dataset="msvd").absent_files == question_files


def test_webvid_uses_url_only_without_local_file(dataset_reader, tmp_path):
    csv_text = (
        "videoid,name,page_idx,page_dir,duration,contentUrl\n"
        '1,"Sea, calm",1,01_50,PT00H00M17S,https://a.test/1.mp4\n'
        "2,NA,1,01_50,PT00H00M17S,https://a.test/2.mp4\n"
        "3,Sky,1,01_50,PT00H00M17S,/etc/3.mp4\n"
    )
    local_row, remote_row, rejected_row = dataset_reader(
        "webvid", {"results_2M_val.csv": csv_text, "01_50/1.mp4": ""}
    )
    assert select_fields([local_row, remote_row], "uri", "text", "split", "problem") == [
        (str(tmp_path / "01_50/1.mp4"), "Sea, calm", "val", None),
        ("https://a.test/2.mp4", "NA", "val", None),
    ]
    assert "only http" in rejected_row["problem"]


def test_cc3m_reader_preserves_quote_characters(dataset_reader):
    tsv_text = '"a quote\thttp://a.test/0\n"whole"\thttp://a.test/1\n'
    rows = dataset_reader("cc3m", {"Train_GCC-training.tsv": tsv_text})
    assert select_fields(rows, "clip", "text") == [
        ("cc3m-train-0", '"a quote'),
        ("cc3m-train-1", '"whole"'),
    ]


def test_lsmdc_reads_all_three_benchmarks(dataset_reader):
    prefix = f"{LSMDC_CLIP_ID}\t{LSMDC_TIMES}"
    rows = dataset_reader(
        "lsmdc",
        {
            f"0001_A_Film/{LSMDC_CLIP_ID}.avi": "",
            "LSMDC16_challenge_1000_publictect.csv": f'{prefix}\t"Go.\n{prefix}\tShe goes.\n',
            "LSMDC16_multiple_choice_valid.csv": f"{prefix}\ta\tb\tc\td\te\n" * 5,
            "LSMDC16_multiple_choice_test_randomized.csv": f"{prefix}\ta\tb\tc\td\te\t5\n",
            "LSMDC16_annos_training_FIB.csv": f"{prefix}\tShe goes.\tShe ____.\tgoes\n",
        },
    )
    assert set(select_fields(rows, "clip", "problem")) == {(LSMDC_CLIP_ID, None)}
    assert select_fields(rows[:2], "text", "split") == [('"Go.', "test"), ("She goes.", "test")]
    assert select_fields(rows[2:8], "answers") == [["a"]] * 5 + [["e"]]
    assert [row["options"].index("a") for row in rows[2:7]] == [0, 1, 2, 3, 4]
    assert select_fields(rows[8:], "kind", "split", "text", "answers") == [
        ("qa", "train", "She _____.", ["goes"])
    ]


def test_ivqa_reads_trimmed_clip_id_and_all_answers(dataset_reader):
    csv_text = "question,video_id,start,end,answer1,answer2,answer3,answer4,answer5\n"
    [row] = dataset_reader(
        "ivqa", {"test.csv": csv_text + "what?,-x_y,3,9,a,a,b,c,a", "-x_y_3_9.webm": ""}
    )
    assert (row["clip"], row["answers"], row["problem"]) == ("-x_y_3_9", list("aabca"), None)


@pytest.mark.parametrize(
    ("dataset", "files", "expected_message"),
    [
        ("kinetics", {}, "Choose from webvid"),
        ("msrvtt-qa", {}, "use --dataset msrvtt"),
        ("didemo", {}, r"\{train,val,test\}_data.json"),
        ("msvd", {"val_qa.json": "[]"}, "needs youtube_mapping.txt"),
        ("activitynet", {"val_q.json": "[]"}, "needs val_a.json"),
        ("activitynet", {"val_a.json": "[]"}, "needs val_q.json"),
        ("nextqa", {"val.csv": "video,question,answer,qid,type\n"}, "`a0`"),
        ("msrvtt", {"test_videodatainfo.json": "[]"}, "lacks `videos`"),
        ("msrvtt", {"val_qa.json": "[]"}, "has no samples"),
        ("msrvtt", {"mc_test.jsonl": '{"answer": "2", "options": ["a", "b"]}'}, "from 0 to 1"),
    ],
)
def test_open_source_reports_missing_or_invalid_annotations(
    tmp_path, dataset, files, expected_message
):
    for file_name, text in files.items():
        (tmp_path / file_name).write_text(text)
    with pytest.raises(DatasetError, match=expected_message):
        open_source(str(tmp_path), dataset=dataset)


def test_dataset_matches_images_only_for_image_benchmarks(dataset_reader):
    files = {"Validation_GCC-1.1.0-Validation.tsv": "a\thttp://a.test/x\n", "cc3m-val-0.jpg": ""}
    assert dataset_reader("cc3m", files)[0]["uri"].endswith("/cc3m-val-0.jpg")
    files = {"val_qa.json": [{"id": 0, "video_id": 0, "question": "q", "answer": "a"}]}
    assert "missing" in dataset_reader("msrvtt", files | {"video0.jpg": ""})[0]["problem"]
