"""`grade` reproduces the scores that were published for these prediction files."""

import shutil

import pytest

from vidray.metrics.grading import grade


def assert_metrics_match(result, expected_metrics):
    assert {name: result.metrics[name] for name in expected_metrics} == pytest.approx(
        expected_metrics, abs=0.05
    )


def test_grade_reproduces_nextqa_scores(real_data_directory, tmp_path):
    directory = real_data_directory / "metrics/nextqa"
    for name in ("val.csv", "test.csv", "rebuilt/atp-hard-ct4.txt"):
        shutil.copy(directory / name, tmp_path)

    def grade_file(glob_pattern, **options):
        return grade(
            str(next(directory.glob(glob_pattern))), str(tmp_path), dataset="nextqa", **options
        )

    accuracy_by_type = {"causal": 46.26, "temporal": 50.74, "descriptive": 59.33}
    expected_metrics = {f"accuracy/type/{name}": value for name, value in accuracy_by_type.items()}
    assert_metrics_match(grade_file("HGA-*"), expected_metrics | {"accuracy": 49.74})
    assert_metrics_match(grade_file("HGA-*", benchmark="nextqa-atp-hard"), {"accuracy": 44.29})
    assert_metrics_match(grade_file("HQGA-*"), {"accuracy": 51.75})


def test_grade_reproduces_activitynet_score(real_data_directory):
    directory = real_data_directory / "metrics/activitynet"
    result = grade(str(directory / "pred_val_example.json"), str(directory), dataset="activitynet")
    assert_metrics_match(result, {"accuracy": 39.84})


def test_grade_reproduces_msrvtt_caption_scores(real_data_directory, tmp_path):
    directory = real_data_directory / "metrics/msrvtt_caption"
    shutil.unpack_archive(directory / "test_videodatainfo.json.zip", tmp_path)
    predictions_path = str(directory / "vidil_predictions.json")
    result = grade(predictions_path, str(tmp_path), dataset="msrvtt", meteor=True)
    assert_metrics_match(
        result, {"cider": 36.42, "bleu4": 26.26, "rouge_l": 51.45, "meteor": 24.69}
    )
    # A tighter tolerance detects the selection of a wrong reference for a single clip.
    assert result.metrics["meteor"] == pytest.approx(24.694658819345, abs=1e-9)
