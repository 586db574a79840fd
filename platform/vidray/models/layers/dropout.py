"""Dropout with a faster CPU implementation than torch's."""

import torch
from torch import Tensor, nn
from torch.nn import functional

INT16_RANGE = 2**16


def apply_dropout(values: Tensor, probability: float) -> Tensor:
    if not probability:
        return values
    if values.is_cuda:
        return functional.dropout(values, probability)
    # Draw 16 random bits per element: torch's 64-bit draws are slower than the preceding layer.
    random_bits = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    random_values = random_bits.view(torch.int16)[: values.numel()].view(values.shape)
    keep_mask = random_values.ge_(round(probability * INT16_RANGE) - INT16_RANGE // 2)
    return values * keep_mask.to(values.dtype).div_(1 - probability)


class FastDropout(nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return apply_dropout(values, self.p if self.training else 0.0)


def replace_dropout_layers(model: nn.Module) -> None:
    """Replace every `nn.Dropout` in `model` with a `FastDropout` of the same probability."""
    for module in model.modules():
        for child_name, child in module.named_children():
            if type(child) is nn.Dropout:
                setattr(module, child_name, FastDropout(child.p))
