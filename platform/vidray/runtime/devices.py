"""Selection of the device and dtype that a model runs in."""

import torch

from vidray.errors import VidrayError
from vidray.runtime.precision import get_requested_precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MAX_GPU_IMAGE_BATCH_SIZE = 128
GPU_BYTES_PER_IMAGE = 125_000_000


def find_gpu() -> torch.device | None:
    """Return the current CUDA device, or None if CUDA is unavailable."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def get_default_device() -> torch.device:
    """Return the current CUDA device, or else the CPU."""
    return find_gpu() or torch.device("cpu")


def resolve_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Return the dtype of `precision`, else of `VIDRAY_PRECISION`, else the fastest on `device`."""
    if precision == "auto":
        precision = get_requested_precision()
    if precision in DTYPES:
        return DTYPES[precision]
    if precision != "auto":
        raise VidrayError(f"Unknown precision {precision!r}. Use auto, {', '.join(DTYPES)}.")
    if device.type == "cuda":
        has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_native_bf16 else torch.float16
    # Emulated bf16 is slower than fp32.
    capabilities = torch.cpu.get_capabilities()
    has_native_bf16 = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return torch.bfloat16 if has_native_bf16 else torch.float32


def get_image_batch_size(device: torch.device) -> int:
    """Return the batch size for a vision tower on `device`.

    On a CPU, a small batch keeps the activations in cache. On a GPU, the batch size is the total
    memory / `GPU_BYTES_PER_IMAGE`, at most `MAX_GPU_IMAGE_BATCH_SIZE`. Free memory is not used, so
    that half-precision results do not depend on other processes.
    """
    if device.type == "cpu":
        return 4
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    return min(MAX_GPU_IMAGE_BATCH_SIZE, max(1, total_bytes // GPU_BYTES_PER_IMAGE))


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy the host `tensor` to `device` without synchronising with the GPU."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor
