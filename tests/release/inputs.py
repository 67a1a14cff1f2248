"""Generated data whose bytes depend on no library's version. Workers import this module.

Resume states hash these bytes, paths and class names, so add to them but change nothing.
"""

import json
import random
import struct
import wave
import zlib
from pathlib import Path

import h5py
import numpy as np
import zarr

FIXTURES = Path(__file__).parent / "fixtures"
NUMBERS = range(12)
NAMES = ["dog" if n % 3 == 0 else "cat" for n in NUMBERS]
PHOTOS = [f"photos/{NAMES[n]}/{n:02}.png" for n in NUMBERS]
TARGETS = [f"targets/{n:02}.png" for n in NUMBERS]
MASKS = [f"masks/{n:02}.png" for n in NUMBERS]
SOUNDS = [f"sounds/{NAMES[n]}/{n:02}.wav" for n in NUMBERS]
SCANS = [f"scans/{NAMES[n]}/{n:02}.npy" for n in NUMBERS]
COLORS = [(0, 0, 0), (255, 0, 0), (0, 0, 255)]
X = np.arange(24, dtype=np.float32).reshape(12, 2)
Y = np.int32([name == "dog" for name in NAMES])


def pixels(n, height=8, width=8):
    """The channels tell each pixel's row, column and image."""
    rows, columns = np.indices((height, width))
    return np.uint8(np.stack([rows * 15, columns * 15, np.full_like(rows, n % 256)], -1))


def mask(n):
    rows, columns = np.indices((8, 8))
    return np.uint8((rows * rows + columns * (rows + 1) + n) // 2 % 3)


def png(image):
    """One stored deflate block, so that no compressor has a say."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    raw = b"".join(b"\0" + row.tobytes() for row in image)
    block = struct.pack("<HH", len(raw), len(raw) ^ 0xFFFF) + raw
    header = struct.pack(">II5B", *image.shape[1::-1], 8, 2 if image.ndim == 3 else 0, 0, 0, 0)
    stream = b"\x78\x01\x01" + block + struct.pack(">I", zlib.adler32(raw))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, [b"IHDR" + header, b"IDAT" + stream, b"IEND"])
    )


def record(n):
    """Every encoding of a shard."""
    return {
        "id": n,
        "label": n % 3 // 2,
        "flag": bool(n % 2),
        "score": n / 8,
        "floats": np.float32([n, -0.5]),
        "integers": np.int64([n, -(2**40)]),
        "huge": np.uint64(2**63 + n),
        "half": np.float16([n, 0.25]),
        "depth": np.int16([[n, -1, 2], [3, 4, -500]]),
        "wave": np.arange(1 + n * 5 % 7, dtype=np.float32),
        "grid": np.full((1 + n % 2, 1 + n % 3), n, np.uint8),
        "text": f"naïve {n}",
        "blob": b"\xff\xfe" + bytes([n + 1]),
        "image": png(pixels(n, 3, 4)),
    }


def _new(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def _write_wav(path, n, length):
    with wave.open(str(_new(path)), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((np.arange(length) % 1000 + 1000 * n).astype("<i2").tobytes())


def write_inputs():
    """Fill the current folder."""
    table = ["file,name,number,real,tags,weight"]
    for n in NUMBERS:
        _new(PHOTOS[n]).write_bytes(png(pixels(n)))
        _new(TARGETS[n]).write_bytes(png(pixels(n + 100, 16, 16)))
        _new(MASKS[n]).write_bytes(png(mask(n)))
        _new(f"colored/{n:02}_mask.png").write_bytes(png(np.uint8(COLORS)[mask(n)]))
        _new(f"images/{n:02}.png").write_bytes(png(pixels(n)))
        _write_wav(SOUNDS[n], n, 20 + n * 7 % 12 * 5)
        np.save(_new(SCANS[n]), np.full((1 + n * 5 % 12, 2), n, "<i2"))
        table.append(f"{PHOTOS[n]},{NAMES[n]},{n % 3},{n / 4},a {'bc'[n % 2]},{1 + n / 2}")
    Path("photos.csv").write_text("\n".join(table))
    Path("sounds.csv").write_text("\n".join(["file,name", *map("{},{}".format, SOUNDS, NAMES)]))
    np.save("x.npy", X)
    np.save("y.npy", Y)
    with h5py.File("arrays.h5", "w") as file:
        file["x"], file["y"] = X, Y
    zarr.save_array("x.zarr", X)
    # A state's digest looks at only a part of each of these.
    np.save("tall.npy", np.arange(600, dtype="<i4")[:, None])
    for n in range(300):
        _new(f"many/{n:03}.png").write_bytes(png(pixels(n, 1, 1)))
    for n in range(6):
        _write_wav(f"long/{n}.wav", n, 70_000)
    write_text_inputs()


class Plain:
    """Sample i is `first + i`, and nothing else is known of it."""

    def __init__(self, count=12, first=0):
        self.count, self.first = count, first

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        return np.float32([self.first + i])


class Labelled(Plain):
    """Three classes of unequal size."""

    @property
    def labels(self):
        return np.int32([(0, 1, 0, 2, 0, 1)[i % 6] for i in range(self.count)])

    def __getitem__(self, i):
        return super().__getitem__(i), self.labels[i]


class Filed(Plain):
    file_paths = PHOTOS


class Keyed(Plain):
    def key(self, i):
        return f"patient{i * 7 % 5}/{i}"


class Versioned(Plain):
    def version(self, i):
        return [i, f"v{i}", (i, 0.5), {"edit": i}][i % 4]


def draw(x, y, rng):
    """Appends a draw to `x`."""
    return np.append(x, rng.integers(1000)), y


def draw_globally(x, y):
    return np.append(x, [np.random.randint(1000), random.randrange(1000)]), y


def rows(first=0, count=24):
    """The columns of a table."""
    numbers = range(first, first + count)
    return {
        "id": list(numbers),
        "name": ["dog" if n % 3 == 0 else "cat" for n in numbers],
        "number": [n % 3 for n in numbers],
        "real": [n / 4 for n in numbers],
        "holes": [None if n % 5 == 0 else n / 2 for n in numbers],
        "town": [("Oslo", "Lima", "Pune")[n % 7 % 3] for n in numbers],
        "text": [f"text {'x' * (n % 4)}{n}" for n in numbers],
        "shop": [n // 12 for n in numbers],
    }


def write_text_inputs():
    """Tables as CSV and JSON Lines, texts, tokens and boxes."""
    for name, table in {"rows": rows(), "parts/a": rows(), "parts/b": rows(24, 12)}.items():
        cells = list(zip(*table.values(), strict=True))
        lines = [",".join("" if cell is None else str(cell) for cell in row) for row in cells]
        _new(f"{name}.csv").write_bytes("\n".join([",".join(table), *lines]).encode())
        records = [json.dumps(dict(zip(table, row, strict=True))) for row in cells]
        _new(f"lines/{name}.jsonl").write_bytes("\n".join(records).encode())
    for n in NUMBERS:
        _new(f"texts/{NAMES[n]}/{n:02}.txt").write_bytes(f"text {'y' * n} {n}".encode())
        _new(f"yolo/images/{n:02}.png").write_bytes(png(pixels(n)))
        _new(f"yolo/labels/{n:02}.txt").write_bytes(b"%d 0.5 0.5 0.25 0.5" % (n % 2))
        corners = "<xmin>1</xmin><ymin>2</ymin><xmax>5</xmax><ymax>7</ymax>"
        box = f"<object><name>{NAMES[n]}</name><bndbox>{corners}</bndbox></object>"
        voc = f"<annotation><filename>{n:02}.png</filename>{box}</annotation>"
        _new(f"voc/{n:02}.xml").write_bytes(voc.encode())
    np.arange(70, dtype="<u2").tofile(_new("tokens/a.bin"))
    np.arange(100, 135, dtype="<u2").tofile(_new("tokens/b.bin"))
    np.save("tokens.npy", np.arange(400, dtype="<i4"))
    coco = {
        "images": [{"id": n, "file_name": f"{n:02}.png", "height": 8, "width": 8} for n in NUMBERS],
        "annotations": [
            {"id": n, "image_id": n % 12, "category_id": 1 + n % 2, "bbox": [1, n % 3, 4, 3]}
            for n in range(17)
        ],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
    }
    Path("coco.json").write_text(json.dumps(coco))
    Path("gone.csv").write_text(Path("photos.csv").read_text() + "\nphotos/gone.png,,,,,1")


def tokenize(text):
    return list(text.encode())
