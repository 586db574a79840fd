"""Training a model with a DeepSpeed engine."""

import math
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vidray.errors import ModelError
from vidray.models.base import VideoModel
from vidray.models.layers.activation_checkpointing import enable_activation_checkpointing
from vidray.runtime.garbage_collection import freeze_gc_objects
from vidray.runtime.gpu_memory import translate_out_of_memory
from vidray_pipelines.train.deepspeed_patches import patch_deepspeed
from vidray_pipelines.train.schedule import Schedule

LossFunction = Callable[[VideoModel], dict[str, Tensor]]
CHECKPOINT_TAG = "zero"
OPTIMIZER_MEMORY_HINT = "Set engine.offload=true, or engine.zero_stage=2 with more workers."
STEP_MEMORY_HINT = (
    "Lower micro_batch_size, or set engine.activation_checkpointing=true or engine.offload=true."
)


class LossModule(nn.Module):
    """Exposes any loss function of `model` as `forward`, the only method that DeepSpeed wraps."""

    def __init__(self, model: VideoModel) -> None:
        super().__init__()
        self.model = model
        self.loss_names: list[str] = []

    def forward(self, zero_input: Tensor, compute_losses: LossFunction) -> Tensor:
        """Stack the results of `compute_losses`.

        The gradient of `zero_input` triggers ZeRO-3's gradient reduction.
        """
        losses = compute_losses(self.model)
        self.loss_names = list(losses)
        return torch.stack([loss.float() for loss in losses.values()]) + zero_input


class Engine:
    """A model and its optimizer. All ranks must call the same methods in the same order."""

    @translate_out_of_memory("creating the optimiser", OPTIMIZER_MEMORY_HINT)
    def __init__(self, model: VideoModel, schedule: Schedule, load_universal: bool = False) -> None:
        """Set `load_universal` if `load_checkpoint` will read DeepSpeed's universal format."""
        import deepspeed

        patch_deepspeed()
        self.schedule, self.settings = schedule, schedule.recipe.engine
        optimizer = create_optimizer(model, schedule)
        self.peak_learning_rates = [group["lr"] for group in optimizer.param_groups]
        self.dtype = optimizer.param_groups[0]["params"][0].dtype
        self.loss_module = LossModule(model)
        # Ranks call a layer a different number of times, so gathering per layer would deadlock.
        deepspeed.utils.set_z3_leaf_modules(self.loss_module, [LossModule])
        # DeepSpeed calls `gc.collect` several times, and each call would scan all imported modules.
        freeze_gc_objects()
        config = self._build_config() | {"checkpoint": {"load_universal": load_universal}}
        self.deepspeed, *_ = deepspeed.initialize(
            model=self.loss_module, optimizer=optimizer, config=config
        )

    @translate_out_of_memory("training", STEP_MEMORY_HINT)
    def train_micro_batch(
        self, compute_losses: LossFunction, weight: float, step: int
    ) -> dict[str, Tensor]:
        """Accumulate gradients scaled by `weight`. A step's last call also updates the model."""
        schedule, parameter_groups = self.schedule, self.deepspeed.optimizer.param_groups
        for group, peak_learning_rate in zip(
            parameter_groups, self.peak_learning_rates, strict=True
        ):
            group["lr"] = peak_learning_rate * schedule.compute_lr_factor(step)
        with enable_activation_checkpointing(self.settings.activation_checkpointing):
            zero_input = torch.zeros((), device=self.loss_module.model.device, requires_grad=True)
            losses = self.deepspeed(zero_input, compute_losses)
        # `weight` already averages over micro-batches and ranks, so cancel DeepSpeed's averaging.
        loss_scale = weight * schedule.accumulation_steps * schedule.worker_count
        self.deepspeed.backward(losses.sum() * loss_scale)
        self.deepspeed.step()
        return dict(zip(self.loss_module.loss_names, losses.detach(), strict=True))

    def has_finite_gradient(self) -> bool:
        """Check the last gradient norm. Always True in fp16, where DeepSpeed skips overflows."""
        gradient_norm = self.deepspeed.get_global_grad_norm()
        # DeepSpeed returns -1 for a norm that is not finite.
        return (
            self.dtype == torch.float16
            or gradient_norm is None
            or 0 <= float(gradient_norm) < math.inf
        )

    @contextmanager
    def enter_eval_mode(self) -> Iterator[None]:
        """Gather all weights on each rank, so that ranks can run the model independently."""
        import deepspeed

        is_sharded = self.settings.zero_stage == 3
        self.deepspeed.eval()
        with deepspeed.zero.GatheredParameters(self.deepspeed.parameters(), enabled=is_sharded):
            yield
        self.deepspeed.train()

    def save_checkpoint(self, directory: Path) -> None:
        """Write this rank's shard of the weights and of the optimizer state to `directory`."""
        (directory / CHECKPOINT_TAG).mkdir(exist_ok=True)
        self.deepspeed.save_checkpoint(
            str(directory), CHECKPOINT_TAG, save_latest=False, exclude_frozen_parameters=True
        )

    def load_checkpoint(self, directory: Path) -> None:
        loaded_path, _ = self.deepspeed.load_checkpoint(
            str(directory), CHECKPOINT_TAG, load_module_strict=False
        )
        if loaded_path is None:
            raise ModelError("The checkpoint's files are missing. To restart, add resume=false.")

    def _build_config(self) -> dict[str, Any]:
        schedule, settings = self.schedule, self.settings
        zero_config: dict[str, Any] = {"stage": settings.zero_stage}
        if settings.offload:
            offload_config = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
            zero_config["offload_optimizer"] = offload_config
            if settings.zero_stage == 3:
                zero_config["offload_param"] = offload_config
        accumulates_bf16 = self.dtype == torch.bfloat16 and schedule.accumulation_steps > 1
        return {
            "train_micro_batch_size_per_gpu": schedule.micro_batch_size,
            "gradient_accumulation_steps": schedule.accumulation_steps,
            "gradient_clipping": schedule.recipe.optimizer.clip_norm,
            "zero_optimization": zero_config,
            "zero_force_ds_cpu_optimizer": False,
            # Accumulating in bf16 would round the gradients of later micro-batches to zero.
            "data_types": {"grad_accum_dtype": "fp32"} if accumulates_bf16 else {},
            "bf16": {"enabled": self.dtype == torch.bfloat16},
            "fp16": {"enabled": self.dtype == torch.float16},
        }


@contextmanager
def convert_to_universal_checkpoint(directory: Path) -> Iterator[Path]:
    """Yield a temporary copy of the checkpoint in `directory` that any worker count can load."""
    with tempfile.TemporaryDirectory(prefix="vidray-universal-") as output_directory:
        command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
        command += [f"--input_folder={directory / CHECKPOINT_TAG}", "--inject_missing_state"]
        command += [f"--output_folder={output_directory}/{CHECKPOINT_TAG}"]
        command += ["--num_extract_workers=1", "--num_merge_workers=1"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise ModelError(
                "DeepSpeed cannot convert the checkpoint for a different worker count: "
                f"{result.stderr.strip().splitlines()[-1]}"
            )
        yield Path(output_directory)


def create_optimizer(model: VideoModel, schedule: Schedule) -> torch.optim.Optimizer:
    """Create AdamW for `model`, with a group per weight decay and learning rate multiplier."""
    settings = schedule.recipe.optimizer
    grouped_weights = defaultdict(list)
    for weight_name, weight in model.named_parameters():
        if weight.requires_grad:
            has_weight_decay = model.has_weight_decay(weight_name, weight)
            group_key = (has_weight_decay, model.get_lr_multiplier(weight_name))
            grouped_weights[group_key].append(weight)
    parameter_groups = [
        {
            "params": weights,
            "weight_decay": settings.weight_decay * has_weight_decay,
            "lr": settings.learning_rate * lr_multiplier,
        }
        for (has_weight_decay, lr_multiplier), weights in grouped_weights.items()
    ]
    # Use torch's fused AdamW, because DeepSpeed's implementation must be compiled first.
    return torch.optim.AdamW(parameter_groups, betas=settings.betas, fused=True)
