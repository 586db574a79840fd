"""Times a VIOLETv2 pre-training step against a reference implementation on stock modules.

    THP_MEM_ALLOC_ENABLE=1 python tests/benchmarks/violet_step.py STORE

The variable gives every implementation huge pages, as `vidray train` has. STORE holds captions.
A step is the teacher, the forward and backward passes, and AdamW, with
dropout and stochastic depth on. The losses are compared first, with both off.
"""

import argparse
import sys
import time
from pathlib import Path
from statistics import median

import torch
from transformers import SwinModel

from vidray import Store
from vidray.models.violet.config import VioletConfig
from vidray.models.violet.model import Violet
from vidray.schema import convert_table_to_samples

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.reference_violet import ReferenceViolet

SWIN_MODEL_ID = "microsoft/swin-base-patch4-window7-224"


def create_timed_step(model, compute_losses):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-8, fused=True)

    def run_step():
        start_time = time.perf_counter()
        total_loss = sum(compute_losses().values())
        total_loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total_loss.item()
        return time.perf_counter() - start_time

    return run_step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("--clips", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--swin", default=SWIN_MODEL_ID, help="inflated as the student, and the teacher"
    )
    args = parser.parse_args()

    store = Store.open(args.store)
    captions_by_clip = {
        sample.clip: sample.text for sample in convert_table_to_samples(store.samples("caption"))
    }
    clip_ids, captions = zip(*list(captions_by_clip.items())[: args.clips], strict=True)
    settings = {"backbone_init": args.swin, "frames": 4, "max_input_tokens": 32}
    config = VioletConfig.from_dict(settings | {"pretraining": {"teachers": {"sif": args.swin}}})
    torch.manual_seed(0)
    vidray_model = Violet(config, trainable=True)
    video_batch = config.prefetch_videos(store, clip_ids, seed=0)
    masked_batch = vidray_model.create_masked_batch(captions, video_batch)

    implementations = {
        "vidray": (
            vidray_model,
            lambda: vidray_model.pretraining.compute_losses(vidray_model.network, masked_batch),
        )
    }
    for dtype in dict.fromkeys([vidray_model.network.video.summary.dtype, torch.float32]):
        reference_model = ReferenceViolet(vidray_model).to(dtype)
        teacher = SwinModel.from_pretrained(args.swin, dtype=dtype)
        implementations[f"literal, {dtype}"] = (
            reference_model,
            lambda model=reference_model, teacher_model=teacher: model.compute_losses(
                masked_batch, teacher_model
            ),
        )

    for name, (model, compute_losses) in implementations.items():
        with torch.no_grad():
            model.eval()
            print(
                name,
                {loss_name: round(float(loss), 3) for loss_name, loss in compute_losses().items()},
            )
            model.train()
    step_functions = {
        name: create_timed_step(*implementation) for name, implementation in implementations.items()
    }
    step_functions["vidray"] = create_timed_step(
        vidray_model, lambda: vidray_model.compute_pretraining_losses(captions, video_batch, False)
    )
    round_timings = [
        {name: run_step() for name, run_step in step_functions.items()} for _ in range(args.repeats)
    ]
    median_seconds = {
        name: median(step_seconds[name] for step_seconds in round_timings)
        for name in step_functions
    }
    print(f"{args.clips} clips a step, on {torch.get_num_threads()} threads")
    for name, seconds in median_seconds.items():
        print(
            f"{name}: {seconds:.2f} s a step, "
            f"{seconds / median_seconds['vidray']:.2f}x vidray's time"
        )


if __name__ == "__main__":
    main()
