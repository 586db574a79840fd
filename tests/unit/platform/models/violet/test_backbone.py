"""The Video Swin backbone, compared with torchvision's and transformers' models."""

import pytest
import torch
from torchvision.models import video as torchvision_video
from transformers import SwinModel

from support.reference_violet import compute_reference_features, create_reference_backbone
from support.violet import TINY_SWIN_SHAPE
from vidray.errors import ModelError
from vidray.models.violet.backbone import VideoSwin, create_meta_backbone
from vidray.models.violet.config import SwinShape
from vidray.models.violet.weights import load_backbone

TINY_SHAPE = SwinShape(**TINY_SWIN_SHAPE)


@pytest.fixture(scope="module")
def backbone():
    torch.manual_seed(0)
    backbone = VideoSwin(TINY_SHAPE).eval()
    for weight in backbone.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return backbone


@pytest.mark.parametrize(("frame_count", "size"), [(1, 224), (3, 224), (1, 256)])
def test_backbone_output_and_gradients_equal_torchvision(backbone, frame_count, size):
    reference_model = create_reference_backbone(backbone, TINY_SHAPE).eval()
    pixels = torch.randn(2, frame_count, size, size, 3, generator=torch.Generator().manual_seed(0))
    actual, expected = backbone(pixels), compute_reference_features(reference_model, pixels)
    assert actual.shape == (2, frame_count, size // 32, size // 32, 64)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(output.square().mean(), list(model.parameters()))
        for model, output in ((backbone, actual), (reference_model, expected))
    ]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_backbone_in_bf16_is_close_to_fp32(backbone):
    pixels, bf16_backbone = torch.randn(3, 2, 96, 96, 3), VideoSwin(TINY_SHAPE).eval()
    bf16_backbone.load_state_dict(backbone.state_dict())
    with torch.no_grad():
        bf16_features = bf16_backbone.bfloat16()(pixels)
        assert torch.cosine_similarity(bf16_features, backbone(pixels), dim=-1).min() > 0.99


@pytest.mark.parametrize("size_name", ["tiny", "small", "base"])
def test_backbone_sizes_have_torchvision_weight_shapes(size_name):
    with torch.device("meta"):
        reference_model = getattr(torchvision_video, f"swin3d_{size_name[0]}")()
    expected = {
        k: v.shape for k, v in reference_model.named_parameters() if not k.startswith("head")
    }
    weights = create_meta_backbone(SwinShape.from_dict(size_name)).state_dict()
    assert {name: value.shape for name, value in weights.items()} == expected


@torch.no_grad()
def test_stochastic_depth_drops_or_scales_whole_clips():
    torch.manual_seed(0)
    block = VideoSwin(TINY_SHAPE, drop_path=0.25).features[-1][0]
    # With a zero attention output, only the MLP branch changes the states.
    for weight in block.attn.proj.parameters():
        weight.zero_()
    states = torch.randn(400, 1, 2, 2, 64)
    eval_residual = (block.eval()(states) - states).flatten(1)
    residual = (block.train()(states) - states).flatten(1)
    is_dropped = (residual == 0).all(dim=1)
    assert float(is_dropped.float().mean()) == pytest.approx(0.25, abs=0.06)
    torch.testing.assert_close(residual[~is_dropped], eval_residual[~is_dropped] / 0.75)


def test_inflated_swin_reproduces_2d_features(swin_directory):
    backbone = load_backbone(TINY_SHAPE, swin_directory).eval()
    image = torch.randn(1, 224, 224, 3)
    # The last frame is paired with a zero frame, so double the image to compensate.
    features = backbone(2 * image[:, None])
    swin_2d = SwinModel.from_pretrained(swin_directory)
    expected = swin_2d(image.permute(0, 3, 1, 2)).last_hidden_state
    torch.testing.assert_close(features.flatten(1, 3), expected, atol=1e-4, rtol=1e-4)
    bias_table = backbone.features[0][0].attn.relative_position_bias_table.view(15, 169, -1)
    assert torch.equal(bias_table[0], bias_table[9])


def test_load_backbone_rejects_corrupt_export(tmp_path):
    (tmp_path / "violet.safetensors").write_bytes(b"truncated")
    with pytest.raises(ModelError, match=r"Cannot read .*violet\.safetensors"):
        load_backbone(TINY_SHAPE, str(tmp_path))


def test_load_backbone_rejects_shape_mismatch(swin_directory):
    with pytest.raises(ModelError, match=r"model\.backbone is width=96"):
        load_backbone(SwinShape.from_dict("tiny"), swin_directory)
    with pytest.raises(ModelError, match="Kinetics weights only for"):
        load_backbone(TINY_SHAPE, "kinetics")
