"""Each masked visual modeling target, compared with a naive computation on the library's model."""

from functools import partial, partialmethod

import numpy as np
import open_clip
import pytest
import torch
import transformers
from skimage.feature import hog
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torchvision.models.optical_flow import RAFT, raft_large

from support.reference_violet import (
    MEAN,
    STD,
    compute_reference_features,
    create_reference_backbone,
)
from support.violet import (
    IMAGE_STATISTICS,
    TINY_SWIN_SHAPE,
    compute_batch_losses,
    create_masked_batch,
    create_pretraining_model,
)
from vidray.errors import ModelError
from vidray.models.violet.config import TARGETS, PretrainingSettings, SwinShape
from vidray.models.violet.targets import flow as flow_module
from vidray.models.violet.targets.base import get_target_class
from vidray.models.violet.weights import load_backbone


@pytest.fixture(autouse=True)
def single_raft_iteration(monkeypatch):
    """RAFT's default `num_flow_updates=12` would dominate this module's run time."""
    monkeypatch.setattr(RAFT, "forward", partialmethod(RAFT.forward, num_flow_updates=1))


@pytest.fixture
def pretraining_model_factory(bert_directory, teacher_directories):
    return partial(create_pretraining_model, bert_directory, teacher_directories)


def load_target(target_name, teacher_paths):
    settings = PretrainingSettings(targets=target_name, teachers=teacher_paths)
    return get_target_class(target_name)(settings, target_name, torch.empty(0))


def normalize_images(pixels, mean, std):
    """Convert uint8 `pixels` [clips, frames, H, W, 3] to normalized [images, 3, H, W]."""
    images = (pixels.flatten(0, 1) / 255 - torch.as_tensor(mean)) / torch.as_tensor(std)
    return images.permute(0, 3, 1, 2)


def compute_reference_target(target_name, pixels, teacher_paths):
    """Return the upstream library's `target_name` of `pixels`: [images, channels, size, size]."""
    images = normalize_images(pixels, MEAN, STD)
    if target_name == "pixel":
        return images
    if target_name == "hog":
        hog_images = [
            hog(image, 9, (8, 8), (2, 2), visualize=True, channel_axis=0)[1]
            for image in images.numpy()
        ]
        return torch.tensor(np.array(hog_images)).float()[:, None]
    if target_name == "depth":
        estimator = transformers.DPTForDepthEstimation.from_pretrained(teacher_paths[target_name])
        images = normalize_images(pixels, *IMAGE_STATISTICS.values())
        return estimator(images).predicted_depth[:, None]
    if target_name == "tvf":
        shape = SwinShape(**TINY_SWIN_SHAPE)
        swin_model = create_reference_backbone(
            load_backbone(shape, teacher_paths[target_name]), shape
        )
        features = compute_reference_features(swin_model, (pixels / 255 - MEAN) / STD)
        return features.flatten(0, 1).permute(0, 3, 1, 2)
    clip_model = open_clip.create_model(f"local-dir:{teacher_paths[target_name]}").eval()
    images = normalize_images(pixels, open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
    images = functional.interpolate(images, 32, mode="bilinear", antialias=True)
    outputs = clip_model.visual.forward_intermediates(
        images, indices=1, normalize_intermediates=True
    )
    return outputs["image_intermediates"][0]


def reshape_to_feature_maps(patch_values, image_count, grid_size):
    """Reshape `patch_values` to [`image_count`, channels, `grid_size`, `grid_size`]."""
    return patch_values.reshape(image_count, grid_size, grid_size, -1).permute(0, 3, 1, 2)


def upsample_mask(mask, scale_factor):
    return mask.repeat_interleave(scale_factor, -2).repeat_interleave(scale_factor, -1)


def compute_patch_states(model, batch):
    return model.pretraining.fuse_batch(model.network, batch)[0][:, :, 1:]


@pytest.mark.parametrize(
    ("target_name", "image_size", "distance", "loss_scale"),
    [
        ("pixel", 64, "l1", 1 / 3),
        ("pixel", 64, "l2", 1 / 3),
        ("hog", 64, "l1", 1),
        ("depth", 64, "l1", 1 / 3),
        ("tvf", 224, "l1", 64 / 3),
        ("clip", 64, "l1", 32 / 3),
    ],
)
@torch.no_grad()
def test_regression_loss_equals_reference(
    pretraining_model_factory, teacher_directories, target_name, image_size, distance, loss_scale
):
    model = pretraining_model_factory(image_size, targets=target_name, distance=distance)
    batch = create_masked_batch(model, 2)
    labels = compute_reference_target(target_name, batch.pixels, teacher_directories)
    patch_size = labels.shape[-1] // (image_size // 32)
    predictions = model.pretraining.heads[target_name](compute_patch_states(model, batch))
    predictions = functional.pixel_shuffle(
        reshape_to_feature_maps(predictions, 4, image_size // 32), patch_size
    )
    mask = upsample_mask(batch.patch_mask.flatten(0, 1), patch_size)
    errors = (predictions - labels).movedim(1, -1)[mask]
    expected = loss_scale * errors.abs().pow(int(distance[1])).mean()
    assert labels.std() > 0
    actual = compute_batch_losses(model, batch)[target_name]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("level_count", [2, 256])
def test_hog_target_equals_scikit_image_on_normalized_crop(level_count):
    """`level_count=2` gives flat regions and gradients exactly on the axes."""
    torch.manual_seed(0)
    pixels = (torch.randint(level_count, (2, 2, 64, 64, 3)) * (255 // (level_count - 1))).byte()
    actual = functional.pixel_shuffle(
        reshape_to_feature_maps(load_target("hog", {}).compute_values(pixels), 4, 2), 32
    )
    expected = compute_reference_target("hog", pixels, None)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def create_classifier(architecture):
    """Return a tiny image classifier of the transformers class named `architecture`."""
    if architecture == "ResNetForImageClassification":
        config = transformers.ResNetConfig(
            embedding_size=4, hidden_sizes=[8, 8, 8, 16], depths=[1, 1, 1, 1]
        )
        return transformers.ResNetForImageClassification(config)
    model_class = getattr(transformers, architecture)
    size_options = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return model_class(model_class.config_class(num_hidden_layers=1, image_size=64, **size_options))


@pytest.mark.parametrize(
    "architecture",
    [
        "ResNetForImageClassification",
        "DeiTForImageClassificationWithTeacher",
        "ViTForImageClassification",
    ],
)
def test_sif_target_equals_teacher_feature_map(pretraining_model_factory, tmp_path, architecture):
    classifier = create_classifier(architecture).eval()
    classifier.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(**IMAGE_STATISTICS).save_pretrained(tmp_path)
    model = pretraining_model_factory(targets="sif", teachers={"sif": str(tmp_path)})
    batch = create_masked_batch(model, 2)
    images = normalize_images(batch.pixels, *IMAGE_STATISTICS.values())
    expected = classifier.base_model(images).last_hidden_state
    if expected.ndim == 3:
        # The last 16 tokens are a 4x4 grid, of which each 2x2 block covers one student patch.
        expected = expected[:, -16:].reshape(4, 2, 2, 2, 2, 16).mean((2, 4)).permute(0, 3, 1, 2)
    actual = reshape_to_feature_maps(
        model.pretraining.targets["sif"].compute_values(batch.pixels), 4, 2
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert compute_batch_losses(model, batch)["sif"] > 0


def test_visual_token_loss_equals_reference(pretraining_model_factory, teacher_directories):
    model = pretraining_model_factory(targets="vq")
    batch, head = create_masked_batch(model, 2), model.pretraining.heads["vq"]
    images = (0.8 * batch.pixels / 255 + 0.1).flatten(0, 1).permute(0, 3, 1, 2)
    codebook = transformers.FlavaImageCodebook.from_pretrained(teacher_directories["vq"])
    feature_maps = reshape_to_feature_maps(head.spread(compute_patch_states(model, batch)), 4, 2)
    mask = upsample_mask(batch.patch_mask.flatten(0, 1), 4)
    logits = head.classify(functional.pixel_shuffle(feature_maps, 4).movedim(1, -1))[mask]
    expected = functional.cross_entropy(logits, codebook.get_codebook_indices(images)[mask])
    torch.testing.assert_close(compute_batch_losses(model, batch)["vq"], expected)


@torch.no_grad()
def test_flow_loss_excludes_large_motion(
    pretraining_model_factory, teacher_directories, monkeypatch
):
    model = pretraining_model_factory(128, targets="flow")
    batch, raft_model = create_masked_batch(model, 2), raft_large().eval()
    raft_model.load_state_dict(torch.load(teacher_directories["flow"]))
    flow = raft_model(*(batch.pixels / 127.5 - 1).permute(1, 0, 4, 2, 3).contiguous())[-1]
    max_motions = flow.abs().flatten(1).amax(dim=1)
    monkeypatch.setattr(flow_module, "MAX_MOTION_PIXELS", float(max_motions.mean()))
    clip_index = max_motions.argmin()
    pair_states = torch.cat(list(compute_patch_states(model, batch)[clip_index]), dim=-1)
    feature_maps = reshape_to_feature_maps(model.pretraining.heads["flow"](pair_states), 1, 4)
    errors = (functional.pixel_shuffle(feature_maps, 32)[0] - flow[clip_index]).abs()
    expected = errors[:, upsample_mask(batch.patch_mask[clip_index].any(dim=0), 32)].mean() / 2
    actual = compute_batch_losses(model, batch)["flow"]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)


class BlockingCopyCounter(TorchFunctionMode):
    """Counts the `Tensor.to(device)` calls, each of which would synchronize with a GPU."""

    copy_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to and not kwargs:
            self.copy_count += isinstance(args[1], torch.device)
        return func(*args, **(kwargs or {}))


def test_flow_target_makes_no_blocking_copies(teacher_directories):
    target, images = load_target("flow", teacher_directories), torch.zeros(1, 3, 128, 128)
    with BlockingCopyCounter() as raft_counter:
        target.teacher(images, images)
    with BlockingCopyCounter() as target_counter:
        target.compute_values(torch.zeros(1, 2, 64, 64, 3, dtype=torch.uint8))
    assert raft_counter.copy_count > 0
    assert target_counter.copy_count == 0


@pytest.mark.parametrize("target_name", ["depth", "vq", "clip"])
def test_teacher_runs_in_small_batches(teacher_directories, target_name):
    target, batch_sizes = load_target(target_name, teacher_directories), []
    first_layer = next(m for m in target.teacher.modules() if isinstance(m, torch.nn.Conv2d))
    first_layer.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output)))
    assert target.compute_values(torch.zeros(3, 2, 64, 64, 3, dtype=torch.uint8)).shape[:3] == (
        3,
        2,
        4,
    )
    assert batch_sizes == [4, 2]


def test_teachers_are_frozen_and_absent_from_state_dict(pretraining_model_factory):
    model = pretraining_model_factory(targets=list(TARGETS)).train()
    model_pointers = {weight.data_ptr() for weight in model.state_dict().values()}
    teachers = [t.teacher for t in model.pretraining.targets.values() if hasattr(t, "teacher")]
    assert len(teachers) == 6
    for teacher in teachers:
        assert not teacher.training
        assert not any(weight.requires_grad for weight in teacher.parameters())
        assert model_pointers.isdisjoint(weight.data_ptr() for weight in teacher.parameters())


@pytest.mark.parametrize("target_name", ["depth", "flow", "sif", "tvf", "vq", "clip"])
def test_target_rejects_missing_or_wrong_teacher(
    bert_directory, teacher_directories, tmp_path, target_name
):
    wrong_source = {"flow": teacher_directories["tvf"], "tvf": teacher_directories["flow"]}.get(
        target_name, bert_directory
    )
    for source in (str(tmp_path / "missing"), wrong_source):
        with pytest.raises(ModelError):
            load_target(target_name, {target_name: source})
