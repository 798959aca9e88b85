"""Photos as model inputs. Noise saturates a trained model, and then any answer looks right."""

import numpy as np

NAMES = ("astronaut", "chelsea", "coffee")


def photo(name, shape, *, channels_last=False, low=0.0, high=1.0, dtype=np.float32):
    """A photo of scikit-image's as a batch of one, with values from `low` to `high`."""
    from skimage import data, transform

    height, width, channels = shape[1:] if channels_last else (*shape[2:], shape[1])
    image = transform.resize(getattr(data, name)(), (height, width))
    if channels == 1:
        image = image.mean(axis=2, keepdims=True)
    # A fourth channel is the previous frame's mask, which starts empty.
    image = np.pad(image, [(0, 0), (0, 0), (0, channels - image.shape[2])])
    image = low + image * (high - low)
    batch = (image if channels_last else image.transpose(2, 0, 1))[None]
    return np.ascontiguousarray(batch if np.dtype(dtype).kind == "f" else batch.round(), dtype)
