"""A generator loss that is independent of the frames: the worst case for retriever drift."""

import torch
from torch.nn.utils.rnn import pad_sequence


def compute_noise_loss(requests, targets, standard_deviation=0.1):
    """Return the marginal loss of `requests`, with a random log-likelihood for each frame."""
    log_weight_rows = [request.log_weights for request in requests]
    log_weights = pad_sequence(log_weight_rows, batch_first=True, padding_value=-torch.inf)
    noise = standard_deviation * torch.randn_like(log_weights)
    return -(log_weights + noise).logsumexp(dim=1).mean()
