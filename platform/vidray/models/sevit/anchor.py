"""The regularization that keeps a fine-tuned query encoder near its pretrained vectors.

The generator's loss gives the query encoder a gradient that is mostly noise, and Adam scales that
noise up to full-size steps. Without a restoring gradient, retrieval degrades within tens of steps.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from vidray.models.encoders import GENERIC_QUESTIONS
from vidray.models.encoders.trainable import TrainableTextEncoder

REFERENCE_TEXTS = (
    *GENERIC_QUESTIONS,
    "a cook slices onions on a wooden board",
    "two players chase a ball across a muddy field",
    "a red truck turns left at a busy junction",
    "waves break on a beach at sunset",
    "an animated rabbit runs through a forest",
    "a presenter reads the news in a studio",
    "a close-up of hands repairing a phone",
    "a crowd cheers while a band plays on stage",
    "a slide with a chart and three lines of text",
    "a baby laughs at a small white dog",
    "snow falls on an empty street at night",
    "a soldier climbs a tower in a video game",
    "an aircraft takes off",
    "workers in helmets unload boxes in a warehouse",
    "a doctor examines a patient",
    "fish swim over a coral reef",
    "what does the girl in the yellow coat pick up from the table?",
    "who opens the door after the lights go out?",
    "which animal jumps over the fence?",
    "how many cars are parked in front of the house?",
    "where does the old man put his glasses?",
    "why is the child crying in the kitchen?",
    "what is written on the sign above the shop?",
    "what instrument is the woman with long hair playing?",
    "when does the train arrive at the station?",
    "is the cat sleeping on the sofa or under it?",
    "what tool does the mechanic use to remove the wheel?",
    "who is dancing beside the swimming pool?",
    "what is the teacher drawing on the board?",
    "what color is the dress that the model wears?",
    "what happens before the cyclist falls?",
    "what is being poured into the bowl?",
)
"""Extra texts for the anchor loss, since a dataset may have only one question and a few labels."""
REFERENCE_TEXTS_PER_BATCH = 4


class RetrieverAnchor:
    """A frozen copy of `encoder`'s initial weights, with the same device and dtype.

    It is not an `nn.Module`, so `frozen_encoder` is excluded from the optimizer, ZeRO's partitions,
    checkpoints and exports.
    """

    def __init__(self, encoder: TrainableTextEncoder) -> None:
        self.encoder = encoder
        self.frozen_encoder = copy.deepcopy(encoder).requires_grad_(False)

    def compute_loss(
        self,
        questions: Sequence[str],
        query_vectors: Tensor,
        discount: float,
        targets: Sequence[str],
    ) -> Tensor:
        """Return the anchor loss of `query_vectors`, `targets` and random `REFERENCE_TEXTS`.

        `query_vectors` is `encoder.embed_questions(questions, discount)`. A loss on `query_vectors`
        alone would not constrain other queries if all `questions` are equal, as in captioning.
        """
        text_indices = torch.randperm(len(REFERENCE_TEXTS))[:REFERENCE_TEXTS_PER_BATCH].tolist()
        anchor_texts = [*targets, *(REFERENCE_TEXTS[index] for index in text_indices)]
        with torch.no_grad():
            frozen_query_vectors = self.frozen_encoder.embed_questions(questions, discount)
            frozen_vectors = self.frozen_encoder(anchor_texts)
        text_drift = _compute_drift(self.encoder(anchor_texts), frozen_vectors)
        return _compute_drift(query_vectors, frozen_query_vectors) + text_drift


def _compute_drift(vectors: Tensor, frozen_vectors: Tensor) -> Tensor:
    """Return the mean of |`vectors` - `frozen_vectors`|² / 2: 1 - cosine for unit vectors."""
    return (vectors - frozen_vectors).square().sum(dim=1).mean() / 2
