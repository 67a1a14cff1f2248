"""A whole training recipe: a random resized crop, a flip, RandAugment and MixUp."""

import math
import os
import random
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from PIL import Image

import keras_stream as ks
from keras_stream._util.machine import usable_cores
from tests.benchmarks import photos
from tests.benchmarks.measure import installed, iteration_rate, medians, ratio_rows
from tests.support import pillow_policy

SIDE, CLASSES, ALPHA, LEVEL = 224, 10, 0.2, 9 / 30


def ours(folder, **options):
    steps = ks.augment
    return photos.ours(
        folder,
        image_size=None,
        label_mode="categorical",
        augment=[steps.RandomResizedCrop(SIDE), steps.RandomFlip(), steps.RandAugment()],
        batch_augment=steps.MixUp(ALPHA),
        **options,
    )


def draw_window(height, width):
    """The top, left, height and width of a crop, and by how much the decoder may shrink it."""
    for _ in range(10):
        area, aspect = height * width * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            break
    else:
        rows = columns = min(height, width)
    by = max(n for n in (1, 2, 4, 8) if n == 1 or min(rows, columns) // n >= SIDE)
    return random.randint(0, height - rows), random.randint(0, width - columns), rows, columns, by


class Photos:
    def __init__(self, paths, labels):
        self.paths, self.labels = paths, np.eye(CLASSES, dtype="float32")[labels]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.load(self.paths[index]), self.labels[index]


class WithPillow(Photos):
    """The calls that torchvision makes, without its overhead, and with a reduced decode."""

    def load(self, path):
        image = Image.open(path)
        top, left, rows, columns, by = draw_window(image.height, image.width)
        full_width = image.width
        if by > 1:
            image.draft("RGB", (image.width // by, image.height // by))
        by = round(full_width / image.width)
        box = [edge / by for edge in (left, top, left + columns, top + rows)]
        image = image if image.mode == "RGB" else image.convert("RGB")
        image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        for name in random.choices(pillow_policy.NAMES, k=2):
            image = pillow_policy.operate(image, name, LEVEL, random.choice((-1, 1)))
        return np.array(image)


class WithAlbumentations(Photos):
    """The window is drawn before decoding, so that simplejpeg can decode at a reduced size."""

    def __init__(self, paths, labels):
        super().__init__(paths, labels)
        self.steps = None

    def load(self, path):
        self.steps = self.steps or albumentations_steps()  # Each worker seeds its own.
        content = Path(path).read_bytes()
        height, width, *_ = simplejpeg.decode_jpeg_header(content)
        *window, by = draw_window(height, width)
        top, left, rows, columns = (number // by for number in window)
        least = -(-height // by), -(-width // by)
        image = simplejpeg.decode_jpeg(content, "RGB", True, True, *least)
        return self.steps(image=image[top : top + rows, left : left + columns])["image"]


def albumentations_steps():
    """It has no RandAugment, so two of its quickest matches for the 14 operations are drawn."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A

    cv2.setNumThreads(0)
    shear, shift, change = math.degrees(math.atan(0.3 * LEVEL)), 150 / 331 * LEVEL, 0.9 * LEVEL
    nearest, none = {"interpolation": cv2.INTER_NEAREST, "p": 1}, (0, 0)

    def saturate(image, **_):  # ColorJitter would also run its three other changes.
        return A.augmentations.pixel.functional.adjust_saturation_torchvision(
            image, 1 + random.choice((-change, change))
        )

    operations = [
        A.NoOp(p=1),
        A.Affine(shear={"x": (-shear, shear), "y": none}, **nearest),
        A.Affine(shear={"x": none, "y": (-shear, shear)}, **nearest),
        A.Affine(translate_percent={"x": (-shift, shift), "y": none}, **nearest),
        A.Affine(translate_percent={"x": none, "y": (-shift, shift)}, **nearest),
        A.Rotate(30 * LEVEL, **nearest),
        A.RandomBrightnessContrast(change, 0, p=1),
        A.Lambda(image=saturate, p=1),
        A.RandomBrightnessContrast(0, change, p=1),
        A.Sharpen((change, change), (1, 1), p=1),
        A.Posterize(7, p=1),
        A.Solarize((1 - LEVEL, 1 - LEVEL), p=1),
        A.AutoContrast(method="pil", p=1),
        A.Equalize(p=1),
    ]
    policy = A.SomeOf(operations, n=2, replace=True, p=1)
    return A.Compose([A.Resize(SIDE, SIDE), A.HorizontalFlip(), policy])


def mixed_up(samples):
    """MixUp on the worker, on uint8, and in place in the memory that the batch is shared in."""
    from torch.utils.data import default_collate

    x, y = default_collate(samples)
    share, batch = random.betavariate(ALPHA, ALPHA), x.numpy()
    for at, image in enumerate(batch):
        cv2.addWeighted(image, share, samples[at - 1][0], 1 - share, 0, dst=image)
    return x, share * y + (1 - share) * y.roll(1, 0)


def under_torch(source):
    from torch.utils.data import DataLoader

    return DataLoader(
        source,
        32,
        shuffle=True,
        num_workers=usable_cores(),
        collate_fn=mixed_up,
        worker_init_fn=lambda _: cv2.setNumThreads(0),
    )


def whole_recipe(settings):
    if not installed("torch"):
        return
    folder = photos.photo_folder(settings)
    files = photos.files_and_labels(folder)
    contenders = {
        "ours": lambda: iteration_rate(ours(folder)),
        "torch, Pillow": lambda: iteration_rate(under_torch(WithPillow(*files))),
    }
    targets = {"torch, Pillow": 3}
    if installed("albumentations"):
        name = "torch, simplejpeg, albumentations"
        contenders[name] = lambda: iteration_rate(under_torch(WithAlbumentations(*files)))
        targets[name] = 1.7
    rates = medians(contenders, settings.rounds)
    yield from ratio_rows("Crop, flip, RandAugment and MixUp, iteration", rates, targets)


CASES = [whole_recipe]
