"""The network's initialization and export, compared with transformers' BERT."""

import shutil

import pytest
import torch
from transformers import BertForMaskedLM, BertModel

from support.reference_violet import ReferenceViolet
from support.violet import create_tiny_violet_config, generate_answers
from vidray.errors import ModelError
from vidray.models.export import export_model, read_spec
from vidray.models.violet.model import Violet
from vidray.models.violet.weights import load_backbone
from vidray.schema import FrameSettings, Prompt


def test_fusion_encoder_equals_transformers_bert(bert_directory):
    model = Violet(create_tiny_violet_config(bert_directory))
    bert_model, network = BertForMaskedLM.from_pretrained(bert_directory), model.network
    token_batch = model.tokenizer.encode_captions(["what colour is the video", "red"], None)
    video_tokens = torch.randn(2, 2, 5, 32)
    expected = torch.cat(
        ReferenceViolet(model).fuse_inputs(video_tokens.flatten(1, 2), token_batch.ids), dim=1
    )
    torch.testing.assert_close(
        network.fusion(*network.build_fusion_input(video_tokens, token_batch)), expected
    )
    cls_states = network.fuse_at_positions(video_tokens, token_batch, torch.tensor([0, 0]), None)
    torch.testing.assert_close(cls_states, expected[:, 10])

    text_states = network.fusion(*network.build_fusion_input(video_tokens[:, :0], token_batch))
    expected_logits = bert_model(token_batch.ids, token_batch.attention_mask).logits
    torch.testing.assert_close(network.run_head("words", text_states), expected_logits)
    decoder_weight = network.heads["words"].decoder.weight
    assert decoder_weight.data_ptr() != network.text.word_embeddings.weight.data_ptr()


def test_export_reproduces_answers_and_backbone_after_move(bert_directory, tmp_path):
    model = Violet(create_tiny_violet_config(bert_directory))
    export_model(model, FrameSettings(), tmp_path / "original")
    export_directory = (tmp_path / "original").rename(tmp_path / "moved")
    loaded_model = Violet(read_spec(export_directory).config)
    [expected] = generate_answers(model, [Prompt("what is shown?")], [1])
    [actual] = generate_answers(loaded_model, [Prompt("what is shown?")], [1])
    assert actual.text == expected.text
    assert actual.evidence[0].score == pytest.approx(expected.evidence[0].score)
    with pytest.raises(ModelError, match="no matching head"):
        generate_answers(loaded_model, [Prompt("which?", ["a", "b"])], [1])
    weights = load_backbone(model.config.backbone, str(export_directory)).state_dict()
    torch.testing.assert_close(weights, model.network.backbone.state_dict(), rtol=0, atol=0)


def test_uniform_attention_gain_averages_values_in_last_layer(bert_directory):
    bert_layers = Violet(create_tiny_violet_config(bert_directory)).network.fusion.layer
    layers = Violet(
        create_tiny_violet_config(bert_directory, uniform_attention_gain=4)
    ).network.fusion.layer
    states, attention = torch.randn(2, 7, 32), bert_layers[-1].attention
    projection = attention.output.dense
    residual = 4 * attention.self.value(states).mean(dim=1) @ projection.weight.T
    attention_output = attention.output.LayerNorm(states + residual[:, None] + projection.bias)
    expected = bert_layers[-1].feed_forward_chunk(attention_output)
    torch.testing.assert_close(layers[-1](states, None), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(layers[0].state_dict(), bert_layers[0].state_dict())


def test_initialized_word_head_maps_embeddings_to_token_ids(bert_directory, tmp_path):
    shutil.copytree(bert_directory, tmp_path, dirs_exist_ok=True)
    BertModel.from_pretrained(bert_directory).save_pretrained(tmp_path)
    network = Violet(create_tiny_violet_config(str(tmp_path))).network
    # Row 0 is [PAD], whose embedding is zero.
    embeddings = network.text.word_embeddings.weight[1:]
    predicted_ids = network.heads["words"](embeddings).argmax(dim=1)
    assert (predicted_ids == torch.arange(1, len(embeddings) + 1)).float().mean() > 0.9
