"""A disk that fails is not reported as a damaged image."""

import errno

import numpy as np
import pytest
import tifffile

from keras_stream.media.image.options import ImageOptions
from keras_stream.media.image.reader import ImageReader
from keras_stream.media.image.windows import StoredImage
from keras_stream.storage.local import Storage
from keras_stream.storage.rasters import extent_of


def test_a_read_error_in_the_header_of_a_scene_stays_one(tmp_path, monkeypatch):
    def fail(self, ranges):
        raise OSError(errno.EIO, "Input/output error")

    tifffile.imwrite(tmp_path / "scene.tif", np.zeros((8, 8), np.uint8))
    extent = extent_of(Storage(), str(tmp_path / "scene.tif"))
    monkeypatch.setattr(Storage, "read_ranges", fail)
    with pytest.raises(OSError) as caught:
        StoredImage.of_tiff(extent, ImageReader(ImageOptions(), []))
    assert caught.value.errno == errno.EIO
