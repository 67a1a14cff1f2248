"""Decoding JPEG files, with no cache."""

import keras

from tests.benchmarks import photos
from tests.benchmarks.measure import fit_rate, medians, ratio_rows, tf_data_settings


def jpeg_through_fit(settings):
    folder = photos.photo_folder(settings)
    with photos.ours(folder) as data:
        pillow = photos.PillowDataset(folder, workers=data.num_workers, use_multiprocessing=True)
        contenders = {
            "ours": fit_rate(data),
            **tf_data_settings(
                "tuned tf.data", lambda n: fit_rate(photos.tuned_tf_data(folder, n))
            ),
            "image_dataset_from_directory": fit_rate(photos.stock_keras(folder)),
            "PyDataset, Pillow, processes": fit_rate(pillow),
        }
        rates = medians(contenders, settings.rounds)
    targets = dict(zip(list(rates)[1:], (1.2, 1.0, 4), strict=True))
    yield from ratio_rows(f"JPEG through `fit`, {keras.backend.backend()}", rates, targets)


CASES = [jpeg_through_fit]
