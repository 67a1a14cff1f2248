"""Other loaders, each set up as its own guide says. They come with the `benchmark` extra."""

from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from keras_stream._util.machine import usable_cores
from tests.benchmarks.photos import SIZE


def quick_decode(content):
    cv2.setNumThreads(0)
    height, width, *_ = simplejpeg.decode_jpeg_header(content)
    by = max(n for n in (1, 2, 4, 8) if n == 1 or min(height, width) // n >= SIZE[0])
    image = simplejpeg.decode_jpeg(content, "RGB", True, True, -(-height // by), -(-width // by))
    return cv2.resize(image, SIZE)


class QuickImages:
    def __init__(self, paths, labels):
        self.paths, self.labels = paths, labels

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return quick_decode(Path(self.paths[index]).read_bytes()), self.labels[index]


def with_torch(paths, labels, batch_size=32):
    from torch.utils.data import DataLoader

    source = QuickImages(paths, labels)
    return DataLoader(
        source, batch_size, shuffle=True, num_workers=usable_cores(), persistent_workers=True
    )


def with_grain(paths, labels, processes):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    data = grain.MapDataset.source(QuickImages(paths, labels)).shuffle(seed=0).batch(32)
    if not processes:
        return data.to_iter_dataset(grain.ReadOptions(usable_cores(), 8))
    options = grain.MultiprocessingOptions(usable_cores(), per_worker_buffer_size=4)
    return data.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(options)


class WithDali:
    def __init__(self, paths, labels):
        from nvidia.dali import fn, pipeline_def

        @pipeline_def(batch_size=32, num_threads=usable_cores(), device_id=None)
        def pipeline():
            files, numbers = fn.readers.file(
                files=paths, labels=labels.tolist(), shuffle_after_epoch=True
            )
            images = fn.decoders.image(files, device="cpu", use_fast_idct=True)
            return fn.resize(images, size=SIZE, antialias=False), numbers

        self.pipeline, self.steps = pipeline(), len(paths) // 32
        self.pipeline.build()

    def __iter__(self):
        for _ in range(self.steps):
            images, _ = self.pipeline.run()
            yield np.asarray(images.as_tensor())


def with_ffcv(paths, labels, file):
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import IntDecoder, SimpleRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    if not file.exists():
        fields = {"image": RGBImageField(write_mode="raw"), "label": IntField()}
        DatasetWriter(str(file), fields, num_workers=usable_cores()).from_indexed_dataset(
            QuickImages(paths, labels)
        )
    pipelines = {"image": [SimpleRGBImageDecoder()], "label": [IntDecoder()]}
    return Loader(
        str(file), 32, usable_cores(), os_cache=True, order=OrderOption.RANDOM, pipelines=pipelines
    )
