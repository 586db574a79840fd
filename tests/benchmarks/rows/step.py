"""Times a SeViT training step against stock modules, at the same precision and trainable weights.

A step is retrieval, the forward and backward passes and AdamW, without DeepSpeed. Both sides are
given the index's vectors. Each round has new clips, so vidray's cache of a frozen tower's features
is cold; it then repeats the batch, as a later epoch would. The stock modules cache nothing.
"""

import math

from inputs import ensure_vectors
from timing import (
    are_losses_close,
    build_speedup_result,
    create_training_step,
    get_run_times,
    time_interleaved,
)

from support.reference_sevit import ReferenceSevit, decode_jpegs, load_reference_clip
from vidray.models.registry import load_model
from vidray.retrieval.frame_index import FaissIndex
from vidray.runtime.devices import get_image_batch_size, resolve_dtype
from vidray.schema import convert_table_to_samples
from vidray.tasks import get_task_class
from vidray_jobs.recipe_files import load_recipe

TARGET_SPEEDUP = 2


def count_trainable_weights(model):
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def measure_row(inputs):
    batch_size, repeat_count = inputs.scale_input_size(4), inputs.get_repeat_count(2)
    store = inputs.ensure_store("questions", 1 + batch_size * repeat_count, "train")
    local_config, _ = inputs.get_sevit_config()
    recipe = load_recipe(inputs.options.step_recipe, [f"store={store.location}"])
    # The reference model has no retriever anchor.
    config = recipe.model.with_overrides(
        generator=local_config.generator, retriever=local_config.retriever, retriever_anchor=0
    )
    task, vectors_by_clip = (
        get_task_class("qa")(store, "train", config),
        ensure_vectors(store, config.retriever),
    )
    frame_index = FaissIndex(vectors_by_clip.values())
    warm_up_sample, *samples = {
        sample.clip: sample for sample in convert_table_to_samples(task.load_samples())
    }.values()
    sample_groups = [
        [warm_up_sample],
        *(samples[offset : offset + batch_size] for offset in range(0, len(samples), batch_size)),
    ]
    warm_up_batch, *batches = [
        task.collate_batch(sample_group, seed=0).attach_index(frame_index)
        for sample_group in sample_groups
    ]

    model = load_model(config, trainable=True)
    dtype, image_batch_size = resolve_dtype(model.device), get_image_batch_size(model.device)
    reference_model = ReferenceSevit(
        load_reference_clip(config.retriever)[0], config, dtype, image_batch_size
    )

    def compute_reference_loss(batch):
        frame_source = batch.videos.frame_source
        clips = [
            (
                vectors_by_clip[clip_id].vectors,
                lambda frame_indices, clip_id=clip_id: decode_jpegs(
                    frame_source.frames(clip_id, "fps", frame_indices).jpegs
                ),
            )
            for clip_id in batch.videos.clip_ids
        ]
        questions = [sample.text for sample in batch.samples]
        return reference_model.compute_loss(
            questions, clips, list(map(task.get_target, batch.samples))
        )

    vidray_step = create_training_step(
        model, lambda batch: sum(task.compute_losses(model, batch, 0).values())
    )
    peer_step = create_training_step(
        reference_model.to(model.device).train(), compute_reference_loss
    )
    vidray_step(warm_up_batch)
    peer_step(warm_up_batch)
    step_functions = {"peer": peer_step, "cold cache": vidray_step}
    if not config.train_vision:
        step_functions["warm cache"] = vidray_step

    def bind_batches(run_step):
        remaining_batches = iter(batches)
        return lambda: float(run_step(next(remaining_batches)))

    timings = time_interleaved(
        {case_name: bind_batches(run_step) for case_name, run_step in step_functions.items()},
        repeat_count,
    )
    peer_timing, weight_counts = (
        timings["peer"],
        (count_trainable_weights(model), count_trainable_weights(reference_model)),
    )
    for case_name in list(step_functions)[1:]:
        losses = timings[case_name].outputs
        yield build_speedup_result(
            f"{recipe.name} step, {batch_size} questions, k={config.train_k}, {case_name}",
            timings[case_name].median_seconds,
            f"stock modules in {dtype}",
            peer_timing.median_seconds,
            TARGET_SPEEDUP,
            is_equivalent=all(map(are_losses_close, losses, peer_timing.outputs))
            and math.isclose(*weight_counts, rel_tol=0.01),
            note=f"losses {losses[0]:.3f} and {peer_timing.first_output:.3f}; "
            f"{weight_counts[0] / 1e6:.1f} and {weight_counts[1] / 1e6:.1f} "
            "million trainable weights",
            runs=get_run_times(timings),
        )
