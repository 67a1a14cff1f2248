"""The options that a zip or a join takes from its sides."""

from typing import Any

from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.options import Options
from keras_stream.order.samplers import derive_key


def inherited_options(sides: list[Options], given: dict[str, Any], owner: str) -> dict[str, Any]:
    """Those that the sides settle. `given` has the ones that the user has passed to `owner`."""
    sizes = {side.batch_size for side in sides}
    if len(sizes) > 1 and "batch_size" not in given:
        raise ArgumentError(
            f"The sides have the batch sizes {[side.batch_size for side in sides]}. "
            f"Pass `batch_size=` to {owner}."
        )
    if any(side.num_shards for side in sides):
        raise ArgumentError(f"Pass `num_shards` to {owner}, not to its sides.")
    seeds = [side.seed for side in sides if side.seed is not None]
    names = ("batch_size", "workers", "use_multiprocessing", "max_queue_size", "timeout")
    return {
        **{name: getattr(sides[0], name) for name in names},
        "drop_remainder": any(side.drop_remainder for side in sides),
        "shuffle": any(side.shuffle for side in sides),
        "seed": derive_key(*seeds) >> 16 if seeds else None,
        "on_error": "skip" if any(side.on_error == "skip" for side in sides) else "raise",
    }
