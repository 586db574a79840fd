"""Importing checkpoints in the key layout that VIOLETv2's authors released."""

import re

import pytest
import torch

from support.reference_violet import create_reference_backbone
from support.violet import create_tiny_violet_config, generate_answers
from vidray.errors import ModelError
from vidray.models.export import read_spec
from vidray.models.violet.model import Violet
from vidray.models.violet.released import import_violet
from vidray.schema import Prompt


@pytest.fixture(scope="module")
def source_model(bert_directory):
    return Violet(create_tiny_violet_config(bert_directory, side=224, frames=5))


@pytest.fixture
def released_weights(source_model):
    """The weights of `source_model`, with the keys and shapes of the authors' checkpoints."""
    network, weights = source_model.network, {}
    swin_model = create_reference_backbone(network.backbone, source_model.config.backbone)
    for key, value in swin_model.state_dict().items():
        if match := re.match(r"features\.(\d)\.(.*)", key):
            stage_index, is_downsample = divmod(int(match[1]), 2)
            key = f"layers.{stage_index}.{'downsample' if is_downsample else 'blocks'}.{match[2]}"
        key = key.replace("mlp.0", "mlp.fc1").replace("mlp.3", "mlp.fc2")
        weights[f"enc_img.swin.{key}"] = value
    for prefix, module in {
        "enc_img.fc.": network.video.projection,
        "enc_img.norm.": network.video.norm,
        "enc_txt.emb_txt.": network.text,
        "trsfr.": network.fusion,
        "fc.": network.heads["matching"],
        "fc_mtm.predictions.": network.heads["words"],
    }.items():
        weights |= module.state_dict(prefix=prefix)
    return weights | {
        "enc_img.emb_cls": network.video.summary.data.view(1, 1, 1, 32),
        "enc_img.emb_odr": network.video.displaced.data.view(1, 1, 1, 32),
        "enc_img.emb_pos": network.video.spatial.data.view(1, 1, 197, 32),
        "enc_img.emb_len": network.video.temporal.data.view(1, 6, 1, 32),
        "fc_mtm.predictions.bias": weights["fc_mtm.predictions.decoder.bias"],
        "decoder_pixel.0.weight": torch.randn(3072, 32, 1, 1),
        "decoder_pixel.0.bias": torch.randn(3072),
        "enc_txt.emb_txt.position_ids": torch.arange(512)[None],
        "feature_model.norm.weight": torch.ones(4),
        "emb_task": torch.ones(10, 32),
    }


def import_weights(weights, bert_directory, directory):
    """Import `weights` to `directory / "model"`, and return the export's config."""
    torch.save(weights, directory / "released.pt")
    import_violet(directory / "released.pt", directory / "model", text_model=bert_directory)
    return read_spec(directory / "model").config


def test_import_restores_all_weights(source_model, released_weights, bert_directory, tmp_path):
    config = import_weights(released_weights, bert_directory, tmp_path)
    model = Violet(config.with_overrides(pretraining={"targets": "pixel"}), trainable=True)
    torch.testing.assert_close(model.network.state_dict(), source_model.network.state_dict())
    head = model.pretraining.heads["pixel"]
    assert torch.equal(head.weight, released_weights["decoder_pixel.0.weight"][..., 0, 0])


@pytest.mark.parametrize(
    ("corrupt_weights", "expected_message"),
    [
        (lambda weights: weights.update(extra=torch.ones(1)), r"1 unexpected \(extra\)"),
        (lambda weights: weights.pop("enc_img.emb_len"), r"1 missing \(video\.temporal\)"),
        (lambda weights: weights.update({"fc.3.bias": torch.ones(2)}), "1 with the wrong shape"),
        (lambda weights: weights.update(code=re.compile("")), "not a PyTorch file of weights"),
        (dict.clear, "contains no Swin"),
    ],
)
def test_import_rejects_invalid_checkpoint(
    released_weights, bert_directory, tmp_path, corrupt_weights, expected_message
):
    corrupt_weights(released_weights)
    with pytest.raises(ModelError, match=expected_message):
        import_weights(released_weights, bert_directory, tmp_path)
    assert not (tmp_path / "model").exists()


def test_import_does_not_initialize_missing_head(released_weights, bert_directory, tmp_path):
    weights = {k: v for k, v in released_weights.items() if not k.startswith("fc_mtm")}
    model = Violet(import_weights(weights, bert_directory, tmp_path))
    with pytest.raises(ModelError, match="no words head"):
        generate_answers(model, [Prompt("what?")], [1])
