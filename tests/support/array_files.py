"""Ways to write, open and edit an array file named "x" in the current folder."""

import shutil

import h5py
import numpy as np
import zarr

ROWS = 16


class Npy:
    width, held = 3, False

    def write(self, path, value, dtype="f4"):
        with open(path, "wb") as file:
            np.save(file, np.full((ROWS, self.width), value, dtype))

    def open(self, path="x"):
        return path

    def edit(self, given, value):
        with open("x", "r+b") as file:
            file.seek(128)
            file.write(np.full((ROWS, self.width), value, "f4").tobytes())


class WideNpy(Npy):
    width = 4096


class Memmap(Npy):
    held = True

    def open(self, path="x"):
        return np.load(path, mmap_mode="r")


class WritableMemmap(Memmap):
    def open(self, path="x"):
        return np.load(path, mmap_mode="r+")

    def edit(self, given, value):
        given[:] = value


class Hdf5:
    held = True

    def write(self, path, value, dtype="f4"):
        with h5py.File(path + ".made", "w") as file:
            file["padding"] = np.zeros(value)  # So that the chunks lie elsewhere in each version.
            rows = np.full((ROWS, 3), value, dtype)
            file.create_dataset("x", data=rows, chunks=(4, 3), compression="gzip")
        shutil.copyfile(path + ".made", path)

    def open(self, path="x"):
        return h5py.File(path)["x"]

    def edit(self, given, value):
        self.write("x", value)


class WritableHdf5(Hdf5):
    def open(self, path="x"):
        return h5py.File(path, "r+")["x"]

    def edit(self, given, value):
        given[:] = value


class Zarr:
    held, options = False, (("zarr_format", 3),)

    def write(self, path, value, dtype="f4"):
        rows = np.full((ROWS, 3), value, dtype)
        zarr.create_array(path, data=rows, chunks=(4, 2), overwrite=True, **dict(self.options))

    def open(self, path="x"):
        return zarr.open_array(path, mode="r+")

    def edit(self, given, value):
        given[:] = value


class Zarr2(Zarr):
    options = (("zarr_format", 2),)


class ShardedZarr(Zarr):
    options = (("shards", (8, 4)),)
