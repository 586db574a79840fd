"""Interleaved timing of implementations, and formatting of the results."""

import time
from dataclasses import dataclass, field
from statistics import median


@dataclass
class Timing:
    run_seconds: list[float] = field(default_factory=list)
    outputs: list = field(default_factory=list)

    @property
    def median_seconds(self):
        return median(self.run_seconds)

    @property
    def first_output(self):
        return self.outputs[0]


def time_interleaved(
    calls, repeat_count, reduce_output=lambda output: output, clock=time.perf_counter
):
    """Time each of `calls` in round-robin order, so that noise affects them equally.

    `reduce_output` reduces an output, outside the timed section, to what the checks need.
    """
    timings = {name: Timing() for name in calls}
    for _ in range(repeat_count):
        for name, call in calls.items():
            start_time = clock()
            output = call()
            timings[name].run_seconds.append(clock() - start_time)
            timings[name].outputs.append(reduce_output(output))
            del output
    return timings


def create_training_step(model, compute_loss):
    """Return a function that runs one AdamW step on `model` and returns `compute_loss`'s result."""
    import torch

    # A learning rate of 1e-12 leaves the weights unchanged, so losses stay comparable.
    trainable_weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable_weights, 1e-12, fused=True)

    def run_step(*arguments):
        loss_value = compute_loss(*arguments)
        loss_value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss_value.detach()

    return run_step


def are_losses_close(loss, reference_loss):
    """Return whether `loss` is within 2% of `reference_loss`, the half-precision tolerance."""
    return abs(loss - reference_loss) <= 0.02 * abs(reference_loss)


@dataclass
class Result:
    work: str
    vidray_value: str
    peer_value: str = ""
    ratio: float | None = None
    target: str = ""
    meets_target: bool | None = None
    is_equivalent: bool = True
    note: str = ""
    runs: dict = field(default_factory=dict)
    """The raw measurements, which only the JSON output includes."""

    def __str__(self):
        ratio = "" if self.ratio is None else f"{self.ratio:.2f}x"
        verdict = {None: "", True: "met", False: "missed"}[self.meets_target]
        verdict = verdict if self.is_equivalent else "CHECK FAILED"
        return format_table_row(
            self.work,
            self.vidray_value,
            self.peer_value,
            ratio,
            self.target,
            verdict,
            self.note,
        )


def build_speedup_result(
    workload_name, vidray_seconds, peer_name, peer_seconds, target_ratio=None, **result_fields
):
    """Compare `vidray_seconds` with `peer_seconds`. `target_ratio` is the minimum speedup."""
    ratio = peer_seconds / vidray_seconds
    target_fields = (
        {"target": f"{target_ratio:g}x", "meets_target": ratio >= target_ratio}
        if target_ratio
        else {}
    )
    return Result(
        workload_name,
        format_duration(vidray_seconds),
        f"{peer_name}: {format_duration(peer_seconds)}",
        ratio,
        **target_fields,
        **result_fields,
    )


def get_run_times(timings):
    return {name: timing.run_seconds for name, timing in timings.items()}


def format_duration(seconds):
    return f"{seconds:.1f} s" if seconds >= 2 else f"{1000 * seconds:.1f} ms"


def format_table_row(*cells):
    return f"| {' | '.join(cells)} |"


def format_table_header(*column_titles):
    return f"{format_table_row(*column_titles)}\n{'|---' * len(column_titles)}|"
