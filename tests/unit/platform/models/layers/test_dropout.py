import pytest
import torch

from vidray.models.layers.dropout import apply_dropout


def test_dropout_preserves_mean():
    torch.manual_seed(0)
    output = apply_dropout(torch.ones(333, 1001), 0.1)
    assert output.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert float(output.mean()) == pytest.approx(1, abs=0.003)
