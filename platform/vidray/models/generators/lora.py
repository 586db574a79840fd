"""Adding LoRA adapters to a model through peft, and merging them into its weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from vidray.models.generators.base import LoraSettings


def add_lora_adapters(
    model: PreTrainedModel, settings: LoraSettings, excluded_modules: Sequence[nn.Module]
) -> None:
    """Freeze `model`; adapt each linear layer outside `excluded_modules` and the output head."""
    from peft import LoraConfig, inject_adapter_in_model

    excluded_layers = set(nn.ModuleList(excluded_modules).modules())
    vocabulary_size = model.config.get_text_config().vocab_size
    layer_names = [
        layer_name
        for layer_name, layer in model.named_modules()
        if isinstance(layer, nn.Linear)
        and layer not in excluded_layers
        and layer.out_features != vocabulary_size
    ]
    lora_config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=layer_names,
    )
    inject_adapter_in_model(lora_config, model)


@torch.no_grad()
def merge_lora_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return a CPU copy of `model.state_dict()` with the adapters merged. `model` is unchanged."""
    copies_by_id: dict[int, Tensor] = {}
    merged_weights = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        if ".lora_" not in name:
            # A copy does not share DeepSpeed's flat buffer. Tied weights share one copy.
            if id(weight) not in copies_by_id:
                copies_by_id[id(weight)] = weight.detach().to("cpu", copy=True)
            merged_weights[name.replace(".base_layer.", ".")] = copies_by_id[id(weight)]
    for name, layer in model.named_modules():
        if hasattr(layer, "get_delta_weight"):
            for adapter_name in layer.active_adapters:
                merged_weights[f"{name}.weight"] += layer.get_delta_weight(adapter_name).cpu()
    return merged_weights
