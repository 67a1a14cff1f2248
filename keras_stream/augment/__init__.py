"""Fast steps for `augment=`, `transform=` and `batch_augment=`. They run on the workers.

Arguments follow torchvision, and every step keeps the dtype. A step for samples takes `x` of shape
(height, width, channels), or a tuple or dict of such, and one draw serves all frames of a clip.
Masks, target images, pixel weights, boxes and keypoints move with the image; `roles` says which is
which where the source cannot. Colour, blur and erasing change only the input images.
Crops, `Resize`, flips and quarter turns also take scans, and any part whose role is `"volume"`.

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

from typing import TYPE_CHECKING

from keras_stream._util.checks import suggestion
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

# What does the work of the steps that torchvision and Keras name otherwise.
_COUNTERPARTS = {
    "AutoAugment": "`RandAugment()` or `TrivialAugment()`",
    "Compose": "a list of steps, or `Chain`",
    "GaussianBlur": "`RandomBlur(p=1)`",
    "Normalize": "`ks.layers.Normalize` in the model",
    "RandomBrightness": "`ColorJitter(brightness=...)`",
    "RandomContrast": "`ColorJitter(contrast=...)`",
    "RandomHorizontalFlip": "`RandomFlip()`",
    "RandomRotation": "`RandomAffine(degrees)`",
    "RandomTranslation": "`RandomAffine(0, translate=...)`",
    "RandomVerticalFlip": '`RandomFlip("vertical")`',
    "RandomZoom": "`RandomAffine(0, scale=...)`",
    "ToTensor": "`ks.layers.Normalize(1 / 255)` in the model",
    "TrivialAugmentWide": "`TrivialAugment()`",
}

if not TYPE_CHECKING:  # A type checker would accept every name.

    def __getattr__(name: str) -> object:
        known = _COUNTERPARTS.get(name)
        hint = f" Use {known}." if known else suggestion(name, __all__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}.{hint}")
