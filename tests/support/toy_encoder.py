"""A minimal dual encoder, which shows all the code that a new one needs."""

import numpy as np

from support.toy_generator import COLOR_NAMES, get_color_name
from vidray.models.encoders import DualEncoder
from vidray.schema import EncoderId

VECTOR_WIDTH = 16


class ColorEncoder(DualEncoder):
    """Embeds a frame as its dominant color, and a text as the first color name in it."""

    @property
    def encoder_id(self):
        return EncoderId(self.name, fingerprint="colors1", checksum="colors1")

    def embed_images(self, jpegs, progress_callback=None):
        vectors = self.embed_texts([get_color_name(jpeg) for jpeg in jpegs])
        if progress_callback:
            progress_callback(len(jpegs))
        return vectors.astype(np.float16)

    def embed_texts(self, texts):
        indices = [
            next((index for index, name in enumerate(COLOR_NAMES) if name in text), -1)
            for text in texts
        ]
        return np.eye(VECTOR_WIDTH, dtype=np.float32)[indices]
