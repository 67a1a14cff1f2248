"""Layers that decode and scale data inside the model, on the accelerator.

Example:

```python
model = keras.Sequential([
    keras.Input((32, 32, 3)),
    ks.layers.Normalize.from_preset("imagenet"),
])
```
"""

from keras_stream.layers.decode_image import DecodeImage
from keras_stream.layers.decode_raw import DecodeRaw
from keras_stream.layers.normalize import Normalize
from keras_stream.layers.tfrecord_layer import TFRecordLayer

__all__ = ["DecodeImage", "DecodeRaw", "Normalize", "TFRecordLayer"]
