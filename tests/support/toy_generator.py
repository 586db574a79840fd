"""A minimal generator, which shows all the code that a new one needs."""

import io

import numpy as np
from PIL import Image

from vidray.models.generators import GenerationResult, Generator

COLOR_NAMES = ["red", "green", "blue"]


class ColorGenerator(Generator):
    """Answers with the dominant color of each frame."""

    def generate_answers(self, requests):
        return [
            GenerationResult(" ".join(map(get_color_name, request.jpegs))) for request in requests
        ]


def get_color_name(jpeg):
    return COLOR_NAMES[np.asarray(Image.open(io.BytesIO(jpeg))).mean(axis=(0, 1)).argmax()]
