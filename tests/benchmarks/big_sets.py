"""Three jobs that do not fit in memory, at full size and at three times that; and WAV folders."""

import keras
import numpy as np
import soundfile

import keras_stream as ks
from tests.benchmarks import photos
from tests.benchmarks.footprint import settled_megabytes
from tests.benchmarks.measure import (
    fit_rate,
    held_megabytes,
    limit_row,
    medians,
    ratio_rows,
    tiny_model,
)


def added_memory(work, make_sequence):
    """The peak that the loader adds to a process that has already run `fit`."""
    for times in (1, 3):
        with make_sequence(times) as data:
            model, marks = tiny_model(), []
            model.fit(data, steps_per_epoch=1, verbose=0)
            data.close()
            before = settled_megabytes()

            def watch(batch, logs, marks=marks):
                marks += [held_megabytes()] if batch % 10 == 0 else []

            model.fit(
                data,
                verbose=0,
                callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=watch)],
            )
            yield limit_row(
                f"{work}, {times}x the data: memory added", max(marks) - before, 600, "MB"
            )


def style_transfer(settings):
    def make(times):
        folders = (photos.photo_folder(settings, count * times) for count in (400, 6287))
        return ks.ZipSequence(
            *(photos.ours(f, labels=None, image_size=256) for f in folders), workers=2
        )

    yield from added_memory("Two unpaired folders", make)


def volumes(settings, times=1):
    """The larger files are holes, to spare the disk; they serve only to measure memory."""
    paths = []
    for name, channels in (("x", 16), ("y", 1)):
        paths.append(settings.scratch / f"volume_{name}{times}.npy")
        if not paths[-1].exists():
            shape = (420 * times, 384, 576, channels)
            np.lib.format.open_memmap(paths[-1], "w+", "float32", shape)
            row = np.random.default_rng(0).random(shape[1:], np.float32).tobytes()
            with paths[-1].open("r+b") as file:
                file.seek(-len(row) * shape[0], 2)
                file.writelines([row] * 420 * (times == 1))
    return paths


class MemmapDataset(keras.utils.PyDataset):
    def __init__(self, paths, **options):
        super().__init__(**options)
        self.arrays = [np.load(path, mmap_mode="r") for path in paths]
        self.order = np.random.default_rng(0).permutation(420)

    def __len__(self):
        return 140

    def __getitem__(self, index):
        return tuple(array[self.order[3 * index : 3 * index + 3]] for array in self.arrays)


def segmentation_array(settings):
    def make(times):
        return ks.ArraySequence(*volumes(settings, times), batch_size=3, workers=2)

    paths = volumes(settings)

    def stock(steps=None, **options):
        return lambda: fit_rate(MemmapDataset(paths, **options), 3, steps_per_epoch=steps)

    contenders = {
        "ours": lambda: fit_rate(make(1), 3),
        "PyDataset over the memmap/one thread": stock(),
        "PyDataset over the memmap/threads": stock(workers=2),
        "PyDataset over the memmap/processes": stock(24, workers=2, use_multiprocessing=True),
    }
    rates = medians(contenders, settings.rounds)
    yield from ratio_rows("5.9 GB array through `fit`", rates, {"PyDataset over the memmap": 2})
    yield from added_memory("5.9 GB array", make)


def radar_files(settings):
    def pad(x, y):
        padded = np.pad(x, ((0, 5), (0, 0)))[..., None]
        return padded, padded

    def add_noise(x, y, rng):
        return x + rng.standard_normal(x.shape, np.float32), y

    def make(times):
        np.savez(settings.scratch / "radar.npz", rad=np.ones((363, 512), np.float32))
        folder = photos.linked(
            settings.scratch / f"radar{times}", [settings.scratch / "radar.npz"], 2000 * times
        )
        return ks.ArrayFilesSequence(folder, "rad", transform=pad, augment=add_noise, workers=2)

    yield from added_memory("Padded and augmented .npz files", make)


def wav_folder(settings):
    soundfile.write(
        settings.scratch / "clip.wav", np.random.default_rng(0).uniform(-1, 1, 16_000), 16_000
    )
    folder = photos.linked(settings.scratch / "wavs", [settings.scratch / "clip.wav"], 16_000)
    options = {"output_sequence_length": 16_000, "verbose": False}
    contenders = {
        "ours": lambda: fit_rate(ks.AudioFolderSequence(folder, **options)),
        "audio_dataset_from_directory": lambda: fit_rate(
            keras.utils.audio_dataset_from_directory(folder, **options)
        ),
    }
    rates = medians(contenders, settings.rounds)
    yield from ratio_rows(
        "One-second WAV files through `fit`", rates, {"audio_dataset_from_directory": 1.5}
    )


CASES = [style_transfer, segmentation_array, radar_files, wav_folder]
