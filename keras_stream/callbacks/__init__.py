"""Keras callbacks that know about our sequences.

Example:

```python
model.fit(seq, callbacks=[ks.callbacks.InputMonitor(seq)])
```
"""

from keras_stream.callbacks.input_monitor import InputMonitor
from keras_stream.callbacks.resume import Resume

__all__ = ["InputMonitor", "Resume"]
