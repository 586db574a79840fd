"""int8 linear layers for a frozen vision tower, on CPUs where they are faster than floats."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from vidray.runtime.devices import resolve_dtype
from vidray.runtime.precision import get_requested_precision

LinearFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A function of (inputs, weight, bias), such as `functional.linear`."""
INT8_MAX = 127
ZERO_POINT = 128


def should_use_int8(reference_tensor: Tensor) -> bool:
    """Return whether int8 applies to `reference_tensor`. It requires the precision `auto`."""
    if reference_tensor.device.type != "cpu" or get_requested_precision() != "auto":
        return False
    # Without `avx512_vnni`, `avx_vnni` or `amx_int8`, the integer accumulators saturate.
    capabilities = torch.cpu.get_capabilities()
    has_native_int8 = any(map(capabilities.get, ("avx512_vnni", "avx_vnni", "amx_int8")))
    return has_native_int8 and reference_tensor.dtype == resolve_dtype(reference_tensor.device)


def create_frozen_linear(reference_tensor: Tensor) -> LinearFunction:
    """Return the fastest linear function for constant weights on `reference_tensor`'s device."""
    return Int8Linear() if should_use_int8(reference_tensor) else functional.linear


class Int8Linear:
    """Quantizes each token with its own scale, so a frame's output is independent of its batch."""

    def __init__(self) -> None:
        self._packed_weights: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if weight not in self._packed_weights:
            int8_weight, multiplier = _quantize_rows(weight.detach().float())
            packed_weight = torch.ops.onednn.qlinear_prepack(int8_weight, None)
            zero_points = torch.zeros(len(multiplier), dtype=torch.long)
            self._packed_weights[weight] = packed_weight, 1 / multiplier[:, 0], zero_points
        int8_inputs, multiplier = _quantize_rows(inputs)
        input_arguments = int8_inputs.view(torch.uint8).bitwise_xor_(ZERO_POINT), 1.0, ZERO_POINT
        output_arguments = 1.0, 0, inputs.dtype  # Scale, zero point and dtype.
        products = torch.ops.onednn.qlinear_pointwise(
            *input_arguments, *self._packed_weights[weight], None, *output_arguments, "none", [], ""
        )
        return torch.addcdiv(bias, products, multiplier, out=products)


def _quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return `rows * multiplier` as int8 (a faster cast than uint8), and each row's multiplier."""
    buffer = rows.abs()
    # Subtract 0.5, because rounding `multiplier` to bf16 can raise the quantized maximum by 0.5.
    multiplier = (INT8_MAX - 0.5) / buffer.amax(dim=-1, keepdim=True).clamp_min(1e-12).float()
    multiplier = multiplier.to(rows.dtype)
    return torch.mul(rows, multiplier, out=buffer).round_().to(torch.int8), multiplier
