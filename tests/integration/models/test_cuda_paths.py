"""Compares each model's CUDA and CPU results. CUDA is simulated if there is no GPU."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch

from support import generators, violet
from support.fake_cuda import use_fake_cuda
from support.frames import InMemoryFrameSource, create_random_jpegs
from vidray.inference.answering import answer_prompts
from vidray.models.encoders import load_encoder
from vidray.models.inputs.transforms import SquareImageTransform
from vidray.models.sevit.config import SevitConfig
from vidray.models.sevit.model import Sevit
from vidray.models.violet.model import Violet
from vidray.runtime.devices import get_default_device
from vidray.schema import Prompt

QUESTION_TEXTS = ["what colour is the video", "which colour is shown on the screen in this clip"]
ANSWERS = ["red", "green"]
PROMPTS = {
    "qa": [Prompt(text) for text in QUESTION_TEXTS],
    "choice": [Prompt(text, ANSWERS) for text in QUESTION_TEXTS],
    "caption": [Prompt("what is shown", is_caption=True)] * 2,
}


@contextmanager
def use_cuda():
    # TF32 convolutions would differ from the CPU's in the fourth digit.
    with (
        nullcontext() if torch.cuda.is_available() else use_fake_cuda(),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        yield


def assert_cuda_matches_cpu(run_model):
    """Compare loss, gradients and answers. `run_model` returns `(model, loss, answers)`."""
    results_by_device = {}
    for device_type, device_context in (
        ("cpu", patch("vidray.runtime.devices.find_gpu", return_value=None)),
        ("cuda", use_cuda()),
    ):
        with device_context:
            torch.manual_seed(0)
            model, loss, answers = run_model()
            assert loss.device.type == device_type
            loss.backward()
            weights = [weight for weight in model.parameters() if weight.grad is not None]
            gradient = np.concatenate([weight.grad.cpu().numpy().ravel() for weight in weights])
            results_by_device[device_type] = loss.item(), gradient, answers
    (expected_loss, expected_gradient, expected_answers), (loss, gradient, answers) = (
        results_by_device.values()
    )
    assert loss == pytest.approx(expected_loss, rel=1e-3)
    assert np.linalg.norm(gradient - expected_gradient) < 0.05 * np.linalg.norm(expected_gradient)
    assert answers == expected_answers


def test_cuda_operation_rejects_cpu_argument():
    with use_cuda(), pytest.raises(RuntimeError, match="device"):
        torch.ones(2, device=get_default_device()) + torch.ones(2)


@pytest.mark.parametrize("should_crop", [True, False])
def test_resizing_on_cuda_matches_pillow(should_crop):
    image_sizes = [(57, 40), (41, 90), (57, 40), (20, 20), (160, 90), (41, 90)]
    jpegs = [create_random_jpegs(1, seed, size)[0] for seed, size in enumerate(image_sizes)]
    transform = SquareImageTransform(32, mean=[0, 0, 0], std=[1 / 255] * 3, should_crop=should_crop)
    expected_pixels = transform(jpegs, torch.empty(0)).numpy()
    with use_cuda():
        pixels = transform(jpegs, torch.empty(0, device=get_default_device())).cpu().numpy()
    # Pillow rounds and clamps to 8 bits after each of its two passes.
    np.testing.assert_allclose(pixels, expected_pixels, atol=2)


@pytest.mark.parametrize(
    ("model_type", "config_overrides"),
    [
        ("blip", {"selector": "topk"}),
        ("blip", {"fusion": "fid", "lora": {}}),
        ("blip", {"selector": "none"}),
        ("florence", {}),
        ("smolvlm", {"fusion": "mar", "lora": {}}),
        *((model_type, {}) for model_type in generators.CHAT_MODELS),
    ],
)
def test_sevit_on_cuda_matches_cpu(model_type, config_overrides, clip_directory):
    default_settings = {
        "selector": "uniform",
        "train_k": 2,
        "test_k": 3,
        "max_output_tokens": 3,
        "beams": 2,
    }
    config = SevitConfig(
        generator=generators.get_tiny_model(model_type),
        retriever=clip_directory,
        **default_settings | config_overrides,
    )
    # Frames of the models' input size need no resizing, so pixels are equal on both devices.
    jpegs_by_clip = {
        clip_id: create_random_jpegs(4, seed, size=(32, 32)) for seed, clip_id in enumerate("ab")
    }

    def run_model():
        video_batch = InMemoryFrameSource(load_encoder(clip_directory), jpegs_by_clip).create_batch(
            *jpegs_by_clip
        )
        model = Sevit(config, trainable=True)
        model.disable_cache()
        loss = model.eval().compute_loss(PROMPTS["qa"], video_batch, ANSWERS, 0.5)
        answers = [
            answer_prompts(model, prompts, video_batch, config) for prompts in PROMPTS.values()
        ]
        return model, loss, [answer.text for batch in answers for answer in batch]

    assert_cuda_matches_cpu(run_model)


@pytest.mark.parametrize("task", [*PROMPTS, "retrieval"])
def test_violet_task_on_cuda_matches_cpu(task, bert_directory):
    config = violet.create_tiny_violet_config(bert_directory, max_output_tokens=3)
    video_batch = violet.create_random_videos(config, 0, 1)

    def run_model():
        model = Violet(config, trainable=True).eval()
        if task == "retrieval":
            return model, model.compute_retrieval_loss(QUESTION_TEXTS, video_batch), []
        loss = model.compute_loss(PROMPTS[task], video_batch, ANSWERS, 0)
        answers = answer_prompts(model, PROMPTS[task], video_batch, config)
        return model, loss, [answer.text for answer in answers]

    assert_cuda_matches_cpu(run_model)


@pytest.mark.parametrize(
    "pretraining_settings",
    [
        {"targets": ["pixel", "hog", "depth", "flow", "sif", "tvf", "vq", "clip"]},
        {"targets": ["order"]},
        {"targets": ["pixel"], "masking": "attended"},
    ],
)
def test_violet_pretraining_on_cuda_matches_cpu(
    pretraining_settings, bert_directory, teacher_directories
):
    config = violet.create_tiny_violet_config(
        bert_directory, pretraining={"teachers": teacher_directories} | pretraining_settings
    )
    video_batch = violet.create_random_videos(config, 0, 1)

    def run_model():
        model = Violet(config, trainable=True).eval()
        return (
            model,
            sum(model.compute_pretraining_losses(QUESTION_TEXTS, video_batch, False).values()),
            [],
        )

    assert_cuda_matches_cpu(run_model)
