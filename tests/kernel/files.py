"""JPEGs of every kind that the kernel takes, from Pillow and from an encoder of our own."""

import io
import struct

import numpy as np
from PIL import Image

from tests.kernel import job_for

SAMPLINGS = {"grey": None, "4:4:4": 0x11, "4:2:2": 0x21, "4:2:0": 0x22}
AC_SYMBOLS = [0x00, 0xF0, *(run << 4 | size for run in range(16) for size in range(1, 11))]


def saved(rng, height, width, sampling="4:2:0", **options):
    """Sharp patches with some noise, so that both flat and full blocks occur."""
    patches = rng.integers(0, 256, (height // 5 + 1, width // 5 + 1, 3)).repeat(5, 0).repeat(5, 1)
    noise = rng.normal(0, rng.choice([0, 4, 60]), (height, width, 3))
    image = Image.fromarray((patches[:height, :width] + noise).clip(0, 255).astype(np.uint8))
    if sampling == "grey":
        image, sampling = image.convert("L"), "4:4:4"
    image.save(file := io.BytesIO(), "JPEG", subsampling=sampling, **options)
    return file.getvalue()


def _segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + bytes(content)


def _random_code(rng, symbols):
    """Any lengths that leave room for each other; some codes are far from complete."""
    lengths = rng.integers(rng.integers(1, 12), 17, len(symbols))
    while (2.0**-lengths).sum() >= 1:
        lengths[rng.choice(np.flatnonzero(lengths < 16))] += 1
    codes, code, last = {}, 0, 0
    for length, symbol in sorted(zip(lengths.tolist(), symbols, strict=True)):
        code, last = code << (length - last), length
        codes[symbol], code = f"{code:0{length}b}", code + 1
    return codes, [*np.bincount(lengths, minlength=17)[1:], *codes]


def _value_bits(value):
    size = abs(value).bit_length()
    return size, f"{value if value > 0 else value + (1 << size) - 1:0{size}b}"[:size]


def _block_bits(rng, difference, dc, ac, largest):
    size, bits = _value_bits(difference)
    parts, last = [dc[size], bits], 0
    for place in np.sort(rng.permutation(63)[: rng.choice([0, 1, 3, 9, 63])] + 1).tolist():
        magnitude = int(largest ** rng.random() ** 4)
        size, bits = _value_bits(magnitude * int(rng.choice([-1, 1])))
        sixteens, run = divmod(place - last - 1, 16)
        parts += [ac[0xF0] * sixteens, ac[run << 4 | size], bits]
        last = place
    return "".join([*parts, ac[0] if last < 63 else ""])


def encoded(rng, height, width, sampling, restart=0, largest=200, coarsest=2):
    """Random coefficients under random Huffman tables, other ones for each component."""
    luma = SAMPLINGS[sampling]
    factors = [luma, 0x11, 0x11] if luma else [0x11]
    head, codes = [b"\xff\xd8", _segment(0xDD, struct.pack(">H", restart))], []
    for n in range(len(factors)):
        (dc, dc_table), (ac, ac_table) = _random_code(rng, range(12)), _random_code(rng, AC_SYMBOLS)
        head.append(_segment(0xC4, [n, *dc_table, 0x10 | n, *ac_table]))
        quantisers = rng.integers(1, coarsest + 1, 64).astype(">u2").tobytes()
        head.append(_segment(0xDB, bytes([0x10 | n]) + quantisers))
        codes.append((dc, ac))
    frame = b"".join(bytes([n + 1, factor, n]) for n, factor in enumerate(factors))
    head.append(_segment(0xC1, struct.pack(">BHHB", 8, height, width, len(factors)) + frame))
    scan = b"".join(bytes([n + 1, 0x11 * n]) for n in range(len(factors)))
    head.append(_segment(0xDA, bytes([len(factors)]) + scan + b"\0\x3f\0"))
    mcus = -(-height // (8 * (factors[0] & 15))) * -(-width // (8 * (factors[0] >> 4)))
    for number, first in enumerate(range(0, mcus, restart or mcus)):
        bits, before = "", [0, 0, 0]
        for _ in range(min(restart or mcus, mcus - first)):
            for n, factor in enumerate(factors):
                for _ in range((factor >> 4) * (factor & 15)):
                    mean = int(rng.integers(-600, 600))
                    bits += _block_bits(rng, mean - before[n], *codes[n], largest)
                    before[n] = mean
        bits += "1" * (-len(bits) % 8)
        if number:
            head.append(bytes([0xFF, 0xD0 + (number - 1) % 8]))
        head.append(int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0"))
    return b"".join([*head, b"\xff\xd9"])


def assorted(rng):
    for sampling in SAMPLINGS:
        yield saved(rng, 19, 35, sampling, quality=95)
        yield saved(rng, 9, 290, sampling, quality=30, optimize=True)
        yield saved(rng, 33, 17, sampling, restart_marker_blocks=2)
        yield encoded(rng, 17, 20, sampling, restart=int(rng.integers(3)))


def any_job(rng, data):
    window = rng.random(4) if rng.random() < 0.3 else None
    return job_for(data, int(rng.choice([1, 1, 2, 4, 8])), rng.random() < 0.2, window)
