"""Times both models on one GPU against their reference baselines, with random weights at real size.

    PYTHONPATH=platform python tests/benchmarks/gpu.py [--only WORK ...] [--clips N]

It downloads nothing and starts no Ray. Each baseline runs at vidray's precision, and every call
starts from pixels or JPEGs on the host. Utilisation is an implementation's measured FLOP/s
divided by the GPU's dense half-precision peak, so skipping operations does not raise it.
"""

import argparse
import gc
import json
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import SwinModel

sys.path.insert(0, str(Path(__file__).parents[1]))
from timing import (
    are_losses_close,
    create_training_step,
    format_table_header,
    format_table_row,
    time_interleaved,
)

from support import full_size, models, reference_violet, violet
from support.frames import InMemoryFrameSource, create_random_jpegs
from support.reference_sevit import (
    ReferenceSevit,
    decode_jpegs,
    embed_reference_images,
    load_reference_clip,
)
from vidray.inference.answering import answer_prompts
from vidray.models.encoders import load_encoder
from vidray.models.inputs.crops import CroppedFrames
from vidray.models.sevit.config import SevitConfig
from vidray.models.sevit.model import Sevit
from vidray.models.video_batch import VideoBatch
from vidray.models.violet.config import VioletConfig
from vidray.models.violet.model import Violet
from vidray.models.violet.targets.base import read_image_statistics
from vidray.models.violet.tokenization import TokenBatch
from vidray.runtime.devices import get_default_device, get_image_batch_size, resolve_dtype
from vidray.schema import Prompt

# Peak dense bf16 or fp16 throughput, keyed by a substring of the GPU name. The first match is used.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "A100": 312,
    "V100": 125,
}
FRAMES_PER_CLIP = 16
COLUMNS = ("Work", "Contender", "Clips/s", "Ratio", "TFLOP/clip", "MFU", "Syncs", "Check")


@dataclass(frozen=True)
class Comparison:
    vidray_call: Callable
    reference_call: Callable
    check_summary: str
    is_equivalent: bool


class ModelDirectories:
    """Model directories, each created on first use."""

    def __init__(self, directory, tiny):
        self.directory, self.is_tiny = directory, tiny
        self.device = get_default_device()
        self.dtype = resolve_dtype(self.device)

    def create_model(self, model_name, create_tiny_model, create_full_size_model):
        return (create_tiny_model if self.is_tiny else create_full_size_model)(
            self.directory / model_name
        )

    @cached_property
    def clip_directory(self):
        return self.create_model(
            "clip", models.create_tiny_clip_model, full_size.create_full_size_clip
        )

    @cached_property
    def blip_directory(self):
        return self.create_model("blip", models.create_tiny_blip, full_size.create_full_size_blip)

    def generate_jpegs(self, clip_index):
        return create_random_jpegs(
            FRAMES_PER_CLIP, clip_index, (56, 40) if self.is_tiny else (512, 384)
        )


def generate_sentences(sentence_count, min_words, max_words):
    rng, words = np.random.default_rng(max_words), models.VOCABULARY_WORDS.split()
    word_counts = rng.integers(min_words, max_words + 1, sentence_count)
    return [" ".join(rng.choice(words, word_count)) for word_count in word_counts]


@torch.no_grad()
def compare_losses(vidray_call, reference_call):
    loss, reference_loss = float(vidray_call()), float(reference_call())
    return f"losses {loss:.3f} and {reference_loss:.3f}", are_losses_close(loss, reference_loss)


def prepare_violet_step(model_directories, clip_count):
    """Prepare a pre-training step on `clip_count` clips, as in the recipe `violet-pretrain`."""
    bert_directory = model_directories.create_model(
        "bert", violet.save_tiny_bert, full_size.create_full_size_bert
    )
    swin_directory = model_directories.create_model(
        "swin", violet.save_tiny_swin, full_size.create_full_size_swin
    )
    settings = {
        "backbone_init": "random",
        "text_init": bert_directory,
        "frames": 4,
        "max_input_tokens": 32,
    }
    settings |= (
        {"backbone": violet.TINY_SWIN_SHAPE, "frames": 1} if model_directories.is_tiny else {}
    )
    config = VioletConfig.from_dict(
        settings | {"pretraining": {"teachers": {"sif": swin_directory}}}
    )
    pixel_shape = clip_count, config.frames, config.side, config.side, 3
    pixels = np.random.default_rng(0).integers(256, size=pixel_shape, dtype=np.uint8)
    crops = CroppedFrames(pixels, np.zeros(pixel_shape[:2]), list(range(clip_count)))
    video_batch, captions = (
        VideoBatch(list(map(str, crops.row_indices)), None, None, crops),
        generate_sentences(clip_count, 6, 24),
    )

    model, device = Violet(config, trainable=True), model_directories.device
    reference_model = reference_violet.ReferenceViolet(model).to(device, model_directories.dtype)
    teacher = SwinModel.from_pretrained(swin_directory, dtype=model_directories.dtype).to(device)
    # The reference model expects `MEAN`, `STD` and the masked batch on `device`.
    reference_violet.MEAN = reference_violet.MEAN.to(device)
    reference_violet.STD = reference_violet.STD.to(device)
    image_statistics = torch.tensor(read_image_statistics(swin_directory), device=device)

    def move_to_device(value):
        if isinstance(value, TokenBatch):
            return TokenBatch(value.ids.to(device), value.attention_mask.to(device))
        return None if value is None else value.to(device)

    def compute_reference_loss(masked_batch):
        masked_batch = replace(
            masked_batch,
            **{
                field.name: move_to_device(getattr(masked_batch, field.name))
                for field in fields(masked_batch)
            },
        )
        with device:
            return sum(
                reference_model.compute_losses(masked_batch, teacher, image_statistics).values()
            )

    masked_batch = model.eval().create_masked_batch(captions, video_batch)
    reference_model.eval()
    loss_comparison = compare_losses(
        lambda: sum(model.pretraining.compute_losses(model.network, masked_batch).values()),
        partial(compute_reference_loss, masked_batch),
    )
    return Comparison(
        create_training_step(
            model.train(),
            lambda: sum(model.compute_pretraining_losses(captions, video_batch, False).values()),
        ),
        create_training_step(
            reference_model.train(),
            lambda: compute_reference_loss(model.create_masked_batch(captions, video_batch)),
        ),
        *loss_comparison,
    )


def create_sevit_models(model_directories, clip_count, trainable):
    """Return both models as in the recipe `sevit-mar`, and `clip_count` clips with a question."""
    config = SevitConfig(
        generator=model_directories.blip_directory,
        retriever=model_directories.clip_directory,
        selector="topk",
        generic_discount=0,
        # The reference model has no retriever anchor.
        retriever_anchor=0,
        # Random weights never emit the end token, so both models generate `max_output_tokens`.
        max_output_tokens=5,
        no_repeat_ngram=0,
    )
    frame_source = InMemoryFrameSource(
        load_encoder(model_directories.clip_directory),
        {
            str(clip_index): model_directories.generate_jpegs(clip_index)
            for clip_index in range(clip_count)
        },
    )
    model = Sevit(config, trainable=trainable)
    # On a CPU, the feature cache would let repeated calls skip the frozen vision tower.
    model.disable_cache()
    reference_model = ReferenceSevit(
        load_reference_clip(model_directories.clip_directory)[0],
        config,
        model_directories.dtype,
        get_image_batch_size(model_directories.device),
    )
    reference_model.to(model_directories.device).train(trainable)
    embed_images, questions = (
        load_encoder(model_directories.clip_directory).embed_images,
        generate_sentences(clip_count, 5, 14),
    )
    stock_clips = [
        (
            embed_images(jpegs),
            lambda indices, jpegs=jpegs: decode_jpegs(jpegs[index] for index in indices),
        )
        for jpegs in frame_source.clips.values()
    ]
    vidray_arguments = list(map(Prompt, questions)), frame_source.create_batch(*frame_source.clips)
    return model, vidray_arguments, reference_model, (questions, stock_clips)


def prepare_sevit_step(model_directories, clip_count):
    model, vidray_arguments, reference_model, reference_arguments = create_sevit_models(
        model_directories, clip_count, trainable=True
    )
    answers = generate_sentences(clip_count, 1, 3)
    vidray_call = partial(model.compute_loss, *vidray_arguments, answers, 0)
    reference_call = partial(reference_model.compute_loss, *reference_arguments, answers)
    step_functions = (
        create_training_step(model, vidray_call),
        create_training_step(reference_model, reference_call),
    )
    return Comparison(*step_functions, *compare_losses(vidray_call, reference_call))


def prepare_generation(model_directories, clip_count):
    model, vidray_arguments, reference_model, reference_arguments = create_sevit_models(
        model_directories, clip_count, trainable=False
    )
    vidray_call, reference_call = (
        partial(answer_prompts, model, *vidray_arguments, model.config),
        partial(reference_model.generate_answers, *reference_arguments),
    )
    answer_pairs = list(zip(vidray_call(), reference_call()[0], strict=True))
    equal_count = sum(
        answer.text.replace(" ", "") == reference_answer.replace(" ", "")
        for answer, reference_answer in answer_pairs
    )
    # Random weights give nearly equal logits, whose order changes in half precision.
    is_equivalent = equal_count == clip_count or model_directories.dtype != torch.float32
    return Comparison(
        vidray_call,
        reference_call,
        f"{equal_count} of {clip_count} answers are the same",
        is_equivalent,
    )


def prepare_embedding(model_directories, clip_count):
    jpegs = [jpeg for i in range(clip_count) for jpeg in model_directories.generate_jpegs(i)]
    clip_model, transform = load_reference_clip(model_directories.clip_directory)
    clip_model.to(model_directories.device, model_directories.dtype)
    vidray_call = partial(load_encoder(model_directories.clip_directory).embed_images, jpegs)

    def embed_with_reference():
        return embed_reference_images(
            clip_model,
            transform,
            decode_jpegs(jpegs),
            get_image_batch_size(model_directories.device),
        )

    mean_cosine = float((vidray_call() * embed_with_reference()).sum(axis=1).mean())
    return Comparison(
        vidray_call,
        embed_with_reference,
        f"cosine {mean_cosine:.4f}; {FRAMES_PER_CLIP} frames a clip",
        mean_cosine > 0.98,
    )


# Values are (function that prepares the workload, clip count per call).
# Stock BLIP keeps every attention map, which limits SeViT's batch size.
WORKLOADS = {
    "violet": (prepare_violet_step, 28),
    "sevit": (prepare_sevit_step, 8),
    "embedding": (prepare_embedding, 32),
    "generation": (prepare_generation, 16),
}


def count_flops(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def count_synchronizations(call):
    """Return the number of host synchronisations that torch detects during `call()`."""
    if not torch.cuda.is_available():
        return None
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        call()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught_warnings)


def repeat_call(call, call_count):
    """Run `call` `call_count` times and synchronise once, so kernel launches stay asynchronous."""
    for _ in range(call_count):
        call()
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def measure_workload(workload_name, model_directories, options):
    prepare_comparison, clip_count = WORKLOADS[workload_name]
    clip_count = options.clips or (2 if model_directories.is_tiny else clip_count)
    torch.manual_seed(0)
    comparison = prepare_comparison(model_directories, clip_count)
    calls = {"literal": comparison.reference_call, "vidray": comparison.vidray_call}
    flop_counts = {implementation: count_flops(call) for implementation, call in calls.items()}
    sync_counts = {
        implementation: count_synchronizations(call) for implementation, call in calls.items()
    }
    repeated_calls = {
        implementation: partial(repeat_call, call, options.calls)
        for implementation, call in calls.items()
    }
    if not model_directories.is_tiny:
        time_interleaved(repeated_calls, 1)
    timings = time_interleaved(repeated_calls, options.repeats)
    for implementation, timing in timings.items():
        call_seconds, peak_tflops = timing.median_seconds / options.calls, options.peak_tflops
        yield {
            "work": workload_name,
            "contender": implementation,
            "clips": clip_count,
            "clips_per_second": clip_count / call_seconds,
            "ratio": timings["literal"].median_seconds / timing.median_seconds,
            "flops_per_clip": flop_counts[implementation] / clip_count,
            "utilisation": peak_tflops
            and flop_counts[implementation] / call_seconds / (peak_tflops * 1e12),
            "synchronisations": sync_counts[implementation],
            "check": comparison.check_summary,
            "is_equivalent": comparison.is_equivalent,
        }


def format_row(row):
    return format_table_row(
        f"{row['work']}, {row['clips']} clips",
        row["contender"],
        f"{row['clips_per_second']:.1f}",
        f"{row['ratio']:.2f}x",
        f"{row['flops_per_clip'] / 1e12:.3g}",
        "" if row["utilisation"] is None else f"{row['utilisation']:.1%}",
        "" if row["synchronisations"] is None else str(row["synchronisations"]),
        row["check"] + ("" if row["is_equivalent"] else ": CHECK FAILED"),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_argument = parser.add_argument
    add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add_argument("--clips", type=int, help="per call; each work has its own default")
    add_argument("--repeats", type=int, default=5)
    add_argument("--calls", type=int, default=4, help="in each timing")
    add_argument(
        "--peak-tflops", type=float, help=f"needed unless the card is {', '.join(PEAK_TFLOPS)}"
    )
    add_argument("--tiny", action="store_true", help="tiny models, which a CPU runs in seconds")
    add_argument("--json", action="store_true", help="print JSON Lines instead of a table")
    options = parser.parse_args()
    if not (torch.cuda.is_available() or options.tiny):
        parser.error("there is no GPU; --tiny tries the benchmark on a CPU")
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    matching_peaks = (
        peak_tflops
        for name_substring, peak_tflops in PEAK_TFLOPS.items()
        if name_substring in device_name
    )
    options.peak_tflops = options.peak_tflops or next(matching_peaks, None)

    all_equivalent = True
    with tempfile.TemporaryDirectory() as directory:
        model_directories = ModelDirectories(Path(directory), options.tiny)
        if not options.json:
            print(
                f"{device_name}, {model_directories.dtype}, torch {torch.__version__}\n\n"
                f"{format_table_header(*COLUMNS)}"
            )
        for workload_name in options.only:
            # Some libraries log to standard output.
            with redirect_stdout(sys.stderr):
                rows = list(measure_workload(workload_name, model_directories, options))
            for row in rows:
                print(json.dumps(row) if options.json else format_row(row), flush=True)
                all_equivalent &= row["is_equivalent"]
            # The models have reference cycles, and the next workload needs their memory.
            gc.collect()
    sys.exit(0 if all_equivalent else "The outputs were not equivalent.")


if __name__ == "__main__":
    main()
