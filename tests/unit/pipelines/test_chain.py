"""`run_chain` with fake training workers."""

import pytest

from support.labelled_stores import build_question, write_store
from support.training_project import SAMPLES, TrainingProject
from vidray.errors import StoreError
from vidray.store import Store
from vidray_pipelines.chain import run_chain
from vidray_pipelines.train.run import train


@pytest.fixture
def training_project(tmp_path, monkeypatch, blip_directory, clip_directory):
    return TrainingProject(tmp_path, monkeypatch, blip_directory, clip_directory)


def test_chain_evaluates_new_test_clip_without_retraining(training_project, caplog):
    recipe = training_project.load_recipe("model.max_output_tokens=2")
    run_id = run_chain(recipe).run_id
    write_store(training_project.directory, [*SAMPLES, build_question("bb", "test")])
    for expected_status in ("ran", "skipped"):
        result = run_chain(recipe)
        assert (result.run_id, result.stages["train"]) == (run_id, "skipped")
        assert result.stages["evaluate"] == expected_status
    write_store(training_project.directory, [*SAMPLES, build_question("bb", "train")])
    assert not train(recipe, reuse=True).reused
    assert "is not reused: its training samples" in caplog.text


def test_chain_passes_split_and_replaced_source_to_ingest(training_project, capsys):
    store_path = training_project.directory / "ingested"
    for manifest_name, answer, replaced_source in (
        ("labels.csv", "red", "[]"),
        ("corrected.csv", "green", "labels.csv"),
    ):
        (training_project.directory / manifest_name).write_text(
            f"video,question,answer\nrg.mp4,which?,{answer}\n"
        )
        overrides = [
            f"ingest.source={training_project.directory / manifest_name}",
            "ingest.split=val",
        ]
        overrides += [f"ingest.replace={replaced_source}", f"store={store_path}"]
        with pytest.raises(StoreError, match="no qa samples in the split 'train'"):
            run_chain(training_project.load_recipe(*overrides))
        assert "ingest: done" in capsys.readouterr().err
    samples = Store.open(store_path).samples().select(["split", "answers"])
    assert samples.to_pylist() == [{"split": "val", "answers": ["green"]}]
