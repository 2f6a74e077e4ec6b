"""From what single environments have seen to a vector environment's observation."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from llarp.common.interface import Interface
from llarp.envs.observations import Seen
from llarp.envs.protocol import Array, Observation


def batched(rows: Sequence[Seen], interface: Interface, skills: int, image_size: int) -> Observation:
    if interface.cameras:
        images = resized([seen.image for seen in rows], image_size)
    else:
        images = np.zeros((len(rows), image_size, image_size, 3), np.uint8)
    observation = {
        "image": images,
        "instruction": tuple(seen.text for seen in rows),
        "holding": np.array([seen.holding for seen in rows], np.int64),
    }
    if interface.cameras > 1:
        observation["more_images"] = np.stack([resized(seen.more_images, image_size) for seen in rows])
    if interface.has_text:
        observation["text"] = tuple(seen.step_text for seen in rows)
    if interface.vector:
        observation["vector"] = np.stack([seen.vector for seen in rows])
    if interface.offers_texts:
        observation["offered"] = tuple(seen.offered for seen in rows)
    if any(seen.allowed is not None for seen in rows):
        every = np.ones(skills, bool)
        observation["action_mask"] = np.stack([every if s.allowed is None else s.allowed for s in rows])
    return observation


def resized(images: Sequence[Array] | Array, size: int) -> Array:
    return np.stack([np.asarray(Image.fromarray(image).resize((size, size))) for image in images])
