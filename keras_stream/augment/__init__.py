"""A few fast operations for `augment=` and `transform=`. They run on the workers, on each sample.

Each takes `x` of shape (height, width, channels), or a tuple or dict of such. Masks, target
images, pixel weights, the boxes of a `DetectionSequence` and all frames of a video get the same
draw. A label from a source of your own gets it only if its height and width fit the image's.

Example:

```python
augment = ks.augment.Chain(ks.augment.RandomResizedCrop((32, 32)), ks.augment.RandomFlip())
seq = ks.ImageFolderSequence("photos", image_size=None, augment=augment)
```
"""

from keras_stream.augment._affine import RandomAffine
from keras_stream.augment._chain import Chain
from keras_stream.augment._colour import ColorJitter, RandomBlur, RandomGrayscale
from keras_stream.augment._crops import CenterCrop, RandomCrop, RandomResizedCrop, Resize
from keras_stream.augment._erasing import RandomErasing
from keras_stream.augment._mixing import CutMix, MixUp, MixUpOrCutMix
from keras_stream.augment._turns import RandomFlip, RandomRotate90

__all__ = [
    "CenterCrop",
    "Chain",
    "ColorJitter",
    "CutMix",
    "MixUp",
    "MixUpOrCutMix",
    "RandomAffine",
    "RandomBlur",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomGrayscale",
    "RandomResizedCrop",
    "RandomRotate90",
    "Resize",
]
