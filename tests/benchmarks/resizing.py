"""What antialiasing costs, against our own default resizing."""

import keras_stream as ks
from tests.benchmarks import photos
from tests.benchmarks.measure import in_turns, ratio_rows


def antialiased(settings):
    folder, peer = photos.photo_folder(settings, 1280), "our default resizing"
    bicubic = {"interpolation": "bicubic", "antialias": True}

    def cropped(**options):
        crop = ks.augment.RandomResizedCrop(photos.SIZE, **options)
        return photos.ours(folder, image_size=None, augment=crop)

    contenders = {
        peer: photos.ours(folder),
        "bicubic": photos.ours(folder, **bicubic),
        "bilinear": photos.ours(folder, antialias=True),
    }
    rates = in_turns(contenders, 2 * settings.rounds)
    yield from ratio_rows("Antialiased bicubic resizing", rates, {peer: 0.75}, "bicubic")
    yield from ratio_rows("Antialiased bilinear resizing", rates, {peer: None}, "bilinear")
    rates = in_turns({peer: cropped(), "ours": cropped(**bicubic)}, 2 * settings.rounds)
    yield from ratio_rows("Antialiased bicubic random resized crop", rates, {peer: None})


CASES = [antialiased]
