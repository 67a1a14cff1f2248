"""Several extents, one after another, so that one number is the address of any byte in them."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.storage.extent import Extent


class Space:
    """Extents under one run of addresses. No read goes across two of them."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        self._extents = extents
        self._starts = [0, *itertools.accumulate(extent.size for extent in extents[:-1])]
        self._start_array = np.array(self._starts)

    def _by_extent(self, addresses: Array) -> Iterator[tuple[Extent, Array | slice, Array]]:
        """Each extent that has some of the addresses, their places, and its own offsets."""
        if not len(addresses):
            return
        first, last = (
            self._start_array.searchsorted([addresses.min(), addresses.max()], "right") - 1
        )
        if first == last:
            yield self._extents[first], slice(None), addresses - self._starts[first]
        else:
            owners = self._start_array.searchsorted(addresses, "right") - 1
            offsets = addresses - self._start_array[owners]
            order = owners.argsort(kind="stable")
            for places in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
                yield self._extents[owners[places[0]]], places, offsets[places]

    def read(self, address: int, size: int) -> bytes:
        owner = bisect.bisect_right(self._starts, address) - 1
        return self._extents[owner].read(address - self._starts[owner], size)

    def read_each(self, addresses: Array, sizes: Array) -> list[bytes]:
        if len(addresses) == 1:
            return [self.read(addresses.item(), sizes.item())]
        found = np.empty(len(addresses), object)
        for extent, places, offsets in self._by_extent(addresses):
            ranges = zip(offsets.tolist(), sizes[places].tolist(), strict=True)
            found[places] = np.fromiter(extent.read_each(ranges), object, len(offsets))
        return list(found)

    def gather(self, addresses: Array, width: int) -> Array:
        """A row of `width` bytes from each address."""
        if len(addresses) == 1:
            return np.frombuffer(self.read(addresses.item(), width), np.uint8)[None]
        rows = np.empty((len(addresses), width), np.uint8)
        for extent, places, offsets in self._by_extent(addresses):
            if len(offsets) == len(rows):
                return extent.gather(offsets, width)
            rows[places] = extent.gather(offsets, width)
        return rows

    def expect(self, addresses: Array, sizes: Array) -> None:
        for extent, places, offsets in self._by_extent(addresses):
            extent.expect(list(zip(offsets.tolist(), sizes[places].tolist(), strict=True)))

    def close(self) -> None:
        for extent in self._extents:
            extent.storage.close()
