"""Layers that decode and scale data inside the model, on the accelerator.

Example:

```python
model = keras.Sequential([
    keras.Input((32, 32, 3), dtype="uint8"),
    ks.layers.Normalize.from_preset("imagenet"),
])
```
"""

from keras_stream.layers.normalize import Normalize

__all__ = ["Normalize"]
