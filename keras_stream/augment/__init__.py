"""Fast steps for `augment=`, `transform=` and `batch_augment=`. They run on the workers.

Arguments follow torchvision, and every step keeps the dtype. A step for samples takes `x` of shape
(height, width, channels), or a tuple or dict of such, and one draw serves all frames of a clip.
Masks, target images, pixel weights, boxes and keypoints move with the image; `roles` says which is
which where the source cannot. Colour, blur and erasing change only the input images.

Example:

```python
A = ks.augment
seq = ks.ImageFolderSequence(
    "photos",
    image_size=None,
    label_mode="categorical",
    augment=[A.RandomResizedCrop(32), A.RandomFlip(), A.RandAugment(), A.RandomErasing()],
    batch_augment=A.MixUp(0.2),
)
```
"""

from keras_stream.augment._affine import RandomAffine
from keras_stream.augment._chain import Chain
from keras_stream.augment._colour import ColorJitter, RandomBlur, RandomGrayscale
from keras_stream.augment._crops import CenterCrop, RandomCrop, RandomResizedCrop, Resize
from keras_stream.augment._erasing import RandomErasing
from keras_stream.augment._mixing import CutMix, MixUp, MixUpOrCutMix
from keras_stream.augment._policies import RandAugment, TrivialAugment
from keras_stream.augment._turns import RandomFlip, RandomRotate90

__all__ = [
    "CenterCrop",
    "Chain",
    "ColorJitter",
    "CutMix",
    "MixUp",
    "MixUpOrCutMix",
    "RandAugment",
    "RandomAffine",
    "RandomBlur",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomGrayscale",
    "RandomResizedCrop",
    "RandomRotate90",
    "Resize",
    "TrivialAugment",
]
