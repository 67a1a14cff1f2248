"""A window of a scene has the values that the whole sample has, and costs only itself."""

import concurrent.futures
import itertools
import os
import time
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from keras_stream.errors import ArgumentError, DataError, StorageError
from keras_stream.media.image import tiff_raster, windows
from keras_stream.source import ReadContext
from keras_stream.sources.arrays.opener import open_array_files, open_arrays
from keras_stream.sources.images.opener import open_image_list, open_segmentation
from keras_stream.storage.derived import DerivedOfEach
from keras_stream.storage.local import Storage
from keras_stream.storage.rasters import RawRaster, decoded_once, extent_of
from tests.support.helpers import photo, start_script
from tests.support.web_server import running

HEIGHT, WIDTH = 70, 100
TILED = {"tile": (32, 48), "compression": "zlib"}
BANDS = {"photometric": "minisblack", "planarconfig": "contig"}


def noise(*shape, dtype="uint8", top=200):
    return np.random.default_rng(len(shape)).integers(0, top, shape).astype(dtype)


def copies():
    root = os.environ["KERAS_STREAM_CACHE"]
    return [name for _, _, names in os.walk(root) for name in names if name.endswith(".copy")]


def assert_windows_equal(raster, whole, axes=2):
    assert (raster.shape, raster.dtype) == (whole.shape, whole.dtype.newbyteorder("="))
    rng = np.random.default_rng(0)
    ends = [np.sort(rng.integers(0, size + 1, (6, 2))).tolist() for size in whole.shape[:axes]]
    drawn = [tuple(itertools.starmap(slice, own)) for own in zip(*ends, strict=True)]
    for window in [*drawn, tuple(slice(0, size) for size in whole.shape[:axes])]:
        np.testing.assert_array_equal(raster.read(window), whole[window])


def images(path, **options):
    return open_image_list([str(path)], verbose=False, **options).source


def loaded(source):
    return source.load(0, ReadContext())


RGB, DEEP = photo(HEIGHT, WIDTH), noise(HEIGHT, WIDTH, 6, dtype="uint16", top=9000)
PLANES = np.moveaxis(DEEP, 2, 0)
PALETTE = noise(3, 256, dtype="uint16", top=65535)
ALL = {"color_mode": None}
TIFFS = {
    "tiles": (RGB, TILED, {}, True),
    "plain": (RGB, {}, {}, True),
    "plain tiles": (RGB, {"tile": (32, 32)}, {"color_mode": "grayscale"}, True),
    "jpeg": (RGB, {"tile": (32, 32), "compression": "jpeg"}, {}, True),
    "big": (DEEP, {**TILED, **BANDS, "bigtiff": True, "byteorder": ">", "predictor": 2}, ALL, True),
    "planar": (PLANES, {**TILED, **BANDS, "planarconfig": "separate"}, ALL, True),
    "plain planar": (PLANES, {**BANDS, "planarconfig": "separate", "byteorder": ">"}, ALL, True),
    "pages": (PLANES, TILED, ALL, True),
    "plain pages": (PLANES, {"imagej": True}, ALL, True),
    "a page per row": (DEEP, {}, ALL, True),
    "a packed page per row": (DEEP, {"compression": "zlib"}, ALL, False),
    "signed": (DEEP[..., 0].astype("int16") - 99, TILED, {}, True),
    "as floats": (RGB, TILED, {"dtype": "float32", "color_mode": "rgba"}, True),
    "palette": (RGB[..., 0], {**TILED, "colormap": PALETTE}, {}, True),
    "inverted": (RGB[..., 0], {**TILED, "photometric": "miniswhite"}, {}, True),
    "flags": (RGB[..., 0] > 99, TILED, {}, True),
    "strips": (RGB, {"compression": "lzw", "rowsperstrip": 8}, {}, False),
    "planar strips": (PLANES, {**BANDS, "planarconfig": "separate", "compression": 8}, ALL, False),
    "cmyk": (noise(HEIGHT, WIDTH, 4), {"photometric": "separated"}, {}, False),
    "alpha": (noise(HEIGHT, WIDTH, 4), TILED, {}, False),
}


@pytest.mark.parametrize("case", TIFFS)
def test_a_tiff_is_read_in_place_where_it_can_be(tmp_path, case):
    pixels, layout, options, is_in_place = TIFFS[case]
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, **layout)
    whole, source = loaded(images(path, image_size=None, **options)), images(path, **options)
    assert source.scene_shape(0) == (HEIGHT, WIDTH)
    for _ in range(2):
        assert_windows_equal(source.open_scene(0).x, whole)
    assert len(copies()) == (not is_in_place)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("layout", [TILED, {"compression": "zlib"}])
def test_scenes_are_upright(tmp_path, orientation, layout):
    tags = [(274, "H", 1, orientation)]
    tifffile.imwrite(path := tmp_path / "a.tif", RGB, **layout, extratags=tags)
    for options in {}, {"exif_transpose": False}:
        whole, source = loaded(images(path, image_size=None, **options)), images(path, **options)
        assert source.scene_shape(0) == whole.shape[:2]
        assert_windows_equal(source.open_scene(0).x, whole)


def write_slide(path):
    with tifffile.TiffWriter(path) as slide:
        for step, tile in (1, (32, 32)), (8, None), (4, (16, 16)):
            about = {"description": "Aperio Image Library v1\n", "metadata": None}
            slide.write(RGB[::step, ::step], tile=tile, compression="jpeg", **about)


def test_a_slide_gives_its_full_level(tmp_path):
    write_slide(path := tmp_path / "a.svs")
    assert_windows_equal(images(path).open_scene(0).x, tifffile.imread(path))
    assert not copies()


def test_a_scene_past_the_pixel_limit_is_neither_decoded_nor_refused(tmp_path):
    side, tile = 20_480, noise(1024, 1024)
    tiles = (tile if number in (0, 21) else None for number in range(400))
    nodata = [(42113, "s", 0, "7")]
    layout = {"shape": (side, side), "dtype": "uint8", "tile": (1024, 1024), "extratags": nodata}
    tifffile.imwrite(path := tmp_path / "a.tif", tiles, compression="zlib", **layout)
    scene = images(path, color_mode="grayscale").open_scene(0)
    window = scene.x.read((slice(1000, 1100), slice(1024, 1100)))[..., 0]
    np.testing.assert_array_equal(window[24:], tile[:76, :76])
    assert scene.nodata == 7
    assert (window[:24] == 7).all()
    assert images(path, max_pixels=300_000_000).open_scene(0).x.shape == (side, side, 3)
    with pytest.raises(DataError, match="over the limit of 1,000"):
        images(path, max_pixels=1000).open_scene(0)


def test_strips_are_copied_without_being_held_whole(tmp_path):
    strips = np.broadcast_to(noise(1, 8192), (12_288, 8192))
    tifffile.imwrite(path := tmp_path / "a.tif", strips, compression="zstd", rowsperstrip=64)
    source = images(path, color_mode=None)
    tracemalloc.start()
    scene = source.open_scene(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < strips.size / 3
    np.testing.assert_array_equal(scene.x.read(np.s_[9000:9002, 0:8192])[..., 0], strips[:2])


def test_few_tiles_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(tiff_raster, "_tiles", kept := tiff_raster._Latest(10_000))
    tifffile.imwrite(path := tmp_path / "a.tif", RGB, **TILED)
    assert_windows_equal(images(path).open_scene(0).x, RGB)
    assert len(kept._kept) == 2


@pytest.mark.parametrize("is_drawing", [False, True])
def test_a_large_image_with_alpha_is_copied_only_if_it_is_a_drawing(
    tmp_path, monkeypatch, is_drawing
):
    monkeypatch.setattr(windows, "SMALL_PIXELS", 100)
    pixels = np.zeros((HEIGHT, WIDTH, 4), "uint8")
    pixels[20:50, 20:80] = (0, 0, 0, 255) if is_drawing else (90, 20, 30, 255)
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, **TILED)
    assert_windows_equal(images(path).open_scene(0).x, loaded(images(path, image_size=None)))
    assert len(copies()) == is_drawing


@pytest.mark.parametrize(
    ("options", "size"),
    [({}, (HEIGHT, WIDTH)), ({"image_size": 40}, (40, 40)), ({"shorter_side": 35}, (35, 50))],
)
def test_only_a_size_that_was_asked_for_counts(tmp_path, options, size):
    Image.fromarray(RGB).save(path := tmp_path / "a.jpg")
    Image.fromarray(noise(HEIGHT, WIDTH, top=3)).save(mask := tmp_path / "a.png")
    whole = options or {"image_size": None}
    assert images(path, **options).scene_shape(0) == size
    assert_windows_equal(images(path, **options).open_scene(0).x, loaded(images(path, **whole)))
    scene = open_segmentation([path], [mask], **options).source.open_scene(0)
    x, y = loaded(open_segmentation([path], [mask], **whole).source)
    assert_windows_equal(scene.x, x)
    assert_windows_equal(scene.y, y)


def test_an_edited_file_is_decoded_anew_and_replaces_its_copy(tmp_path):
    for name in "ab":
        Image.fromarray(RGB).save(tmp_path / f"{name}.png")
    source = open_image_list([tmp_path / "a.png", tmp_path / "b.png"]).source
    source.open_scene(0), source.open_scene(1)
    Image.fromarray(RGB[::-1]).save(tmp_path / "b.png")
    assert_windows_equal(source.open_scene(1).x, RGB[::-1])
    assert len(copies()) == 2


def test_a_tiff_that_is_replaced_or_damaged_is_an_error(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", RGB, **TILED)
    scene, content = images(path).open_scene(0), path.read_bytes()
    path.write_bytes(content[:-200])
    with pytest.raises(StorageError, match="was replaced"):
        scene.x.read(np.s_[0:9, 0:9])
    with pytest.raises(DataError, match="truncated"):
        images(path).open_scene(0)
    path.write_bytes(content[:-200] + bytes(200))
    with pytest.raises(DataError, match="damaged"):
        images(path).open_scene(0).x.read(np.s_[60:70, 90:100])


def test_a_warning_is_kept_with_the_copy(tmp_path):
    layout = {"photometric": "rgb", "extrasamples": [0], "compression": "zlib"}
    tifffile.imwrite(path := tmp_path / "a.tif", noise(HEIGHT, WIDTH, 4), **layout)
    for _ in range(2):
        (notice,) = images(path).open_scene(0).notices.values()
        assert "has 4 bands" in notice


CLASSES = np.kron(noise(7, 10, top=3), np.ones((10, 10), "uint8"))
COLOURS = [(0, 0, 0), (200, 10, 10), (9, 9, 90)]
MASKS = {
    "numbers": (CLASSES, {}, {}),
    "wide": (CLASSES.astype("uint16") * 300, {}, {}),
    "ignored": (CLASSES, {}, {"ignore_index": -1}),
    "palette": (CLASSES, {"colormap": PALETTE}, {}),
    "flags": (CLASSES > 0, {}, {"mask_threshold": 127}),
    "colours": (np.array(COLOURS, "uint8")[CLASSES], {}, {"colors": COLOURS}),
    "rule": (np.array(COLOURS, "uint8")[CLASSES], {}, {"colors": lambda rgba: rgba[..., 0] > 99}),
    "threshold": (CLASSES * 120, {}, {"mask_threshold": 200, "ignore_index": 120}),
}


def pair(folder, mask, layout=TILED, **options):
    (folder / "masks").mkdir(exist_ok=True)
    tifffile.imwrite(folder / "a.tif", RGB, **TILED)
    tifffile.imwrite(folder / "masks" / "a.tif", mask, **layout)
    return open_segmentation([folder / "a.tif"], folder / "masks", verbose=False, **options).source


@pytest.mark.parametrize("small_pixels", [100, windows.SMALL_PIXELS])
@pytest.mark.parametrize("case", MASKS)
def test_masks_follow_all_their_rules(tmp_path, monkeypatch, case, small_pixels):
    monkeypatch.setattr(windows, "SMALL_PIXELS", small_pixels)
    mask, layout, options = MASKS[case]
    whole = loaded(pair(tmp_path, mask, TILED | layout, image_size=None, **options))[1]
    assert len(np.unique(whole)) > 1
    assert_windows_equal(pair(tmp_path, mask, TILED | layout, **options).open_scene(0).y, whole)
    assert len(copies()) == ("colors" in options or "mask_threshold" in options)


@pytest.mark.parametrize("small_pixels", [100, windows.SMALL_PIXELS])
@pytest.mark.parametrize(
    ("mask", "layout", "options", "message"),
    [
        (CLASSES, TILED, {"mask_threshold": 127}, "leaves it empty"),
        (CLASSES, {"tile": (32, 32), "compression": "jpeg"}, {}, "lossy"),
        (CLASSES[::2, ::2], TILED, {}, "35 x 50, but the image is 70 x 100"),
        (MASKS["colours"][0], TILED, {}, "in colour"),
        (np.dstack([0 * RGB, CLASSES]), TILED, {}, "alpha"),
    ],
)
def test_a_bad_mask_is_named(tmp_path, monkeypatch, mask, layout, options, message, small_pixels):
    monkeypatch.setattr(windows, "SMALL_PIXELS", small_pixels)
    with pytest.raises(DataError, match=f"its target.*masks.*{message}"):
        pair(tmp_path, mask, layout, **options).open_scene(0)


@pytest.mark.parametrize("exif_transpose", [True, False])
def test_a_mask_is_turned_onto_its_photo(tmp_path, exif_transpose):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(RGB).save(path := tmp_path / "a.jpg", exif=exif)
    drawn = CLASSES if exif_transpose else np.rot90(CLASSES, -1)
    tifffile.imwrite(mask := tmp_path / "a.tif", drawn, **TILED)
    source = open_segmentation([path], [mask], None, exif_transpose=exif_transpose).source
    for _ in range(2):
        for raster, whole in zip(source.open_scene(0)[:2], loaded(source), strict=True):
            assert_windows_equal(raster, whole)


def test_scenes_lie_in_archives_and_on_servers(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, **TILED)
    np.save(tmp_path / "a.npy", RGB)
    Image.fromarray(RGB).save(tmp_path / "a.png")
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    for method in zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED:
        with zipfile.ZipFile(tmp_path / f"{method}.zip", "w", method) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    with running() as server:
        server.files = files
        for root in tmp_path / "0.zip", tmp_path / "8.zip", server.url:
            arrays = open_array_files([f"{root}/a.npy"]).source
            for source in images(f"{root}/a.tif"), images(f"{root}/a.png"), arrays:
                assert source.scene_shape(0) == (HEIGHT, WIDTH)
                assert_windows_equal(source.open_scene(0).x, RGB)
                source.close()


@pytest.mark.parametrize("shape", [(HEIGHT, WIDTH, 3), (9, 3000, 2), (40, 40, 1200, 1)])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_array_files_are_scenes_of_any_size(tmp_path, shape, order, save):
    values = np.arange(np.prod(shape), dtype=">i4").reshape(shape) % 1000
    values = np.asarray(values, ">i4", order)
    for name, array in ("a", values[:5, :7]), ("b", values):
        save(tmp_path / name, array)
    source = open_array_files(tmp_path, verbose=False).source
    assert source.scene_shape(1) == shape[:-1]
    assert_windows_equal(source.open_scene(1).x, values, len(shape) - 1)
    assert len(copies()) == (save is np.savez_compressed)


def test_an_array_file_has_a_mask_or_a_label(tmp_path):
    np.savez(tmp_path / "a.npz", x=RGB, mask=CLASSES, small=CLASSES[:9], label=3)
    assert_windows_equal(open_array_files(tmp_path, "x", "mask").source.open_scene(0).y, CLASSES)
    labelled = open_array_files(tmp_path, "x", "label").source
    assert labelled.open_scene(0).y is None
    assert labelled.scene_sample(0, RGB[:4, :4], None)[1] == 3
    with pytest.raises(DataError, match="not on the grid"):
        open_array_files(tmp_path, "x", "small").source.open_scene(0)
    with pytest.raises(ArgumentError, match="several keys"):
        open_array_files(tmp_path, "x", ["mask", "label"]).source.open_scene(0)


def stored(folder, kind, values):
    np.save(path := folder / "x.npy", values)
    chunks = (1, *values.shape[1:]) if "whole" in kind else (1, 64, 64, 1)
    if "hdf5" in kind:
        with h5py.File(folder / "x.h5", "w") as file:
            file.create_dataset("x", data=values, chunks=chunks, compression="lzf")
        return h5py.File(folder / "x.h5")["x"]
    if "zarr" in kind:
        return zarr.create_array(folder / "x.zarr", data=values, chunks=chunks)
    np.save(folder / "flipped.npy", values[:, ::-1])
    flipped = np.load(folder / "flipped.npy", mmap_mode="r")[:, ::-1]
    return {"memory": values, "npy": path, "view": flipped}[kind]


@pytest.mark.parametrize(
    "kind", ["memory", "npy", "view", "hdf5", "whole hdf5", "zarr", "whole zarr"]
)
def test_rows_of_arrays_are_scenes(tmp_path, kind):
    values = noise(2, 130, 1100 if "whole" in kind else 70, 1, dtype="float64")
    source = open_arrays(stored(tmp_path, kind, values), [4, 5], [0.5, 2.0]).source
    assert_windows_equal(source.open_scene(1).x, values[1])
    assert source.scene_sample(1, values[1], None)[1:] == (5, 2.0)
    assert len(copies()) == ("whole" in kind)


def test_an_array_may_lack_channels():
    volumes = noise(2, 8, 9, 10)
    source = open_arrays(volumes, volumes > 99).source
    assert source.scene_axes == 2
    scene = source.with_scene_axes(3).open_scene(1)
    assert_windows_equal(scene.x, volumes[1][..., None], 3)
    assert_windows_equal(scene.y, volumes[1] > 99, 3)
    assert open_arrays(volumes[:, 0, 0]).source.scene_axes == 0


def test_a_row_may_be_larger_than_memory(tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (2, 400_000, 400_000, 3), "u1", chunks=(1, 64, 64, 3), fillvalue=9)
    with h5py.File(tmp_path / "x.h5") as file:
        source = open_arrays(file["x"]).source
        assert (source.open_scene(1).x.read(np.s_[300_000:300_009, 5:9]) == 9).all()
        assert source.signature() == source.signature()
        with pytest.raises(ArgumentError, match=r"seq\.patches"):
            loaded(source)


def test_windows_leave_nothing_resident_and_few_files_open(tmp_path):
    psutil = pytest.importorskip("psutil")
    shape, process = (64, 256, 4096), psutil.Process()
    (path := tmp_path / "raw").write_bytes(bytes(np.prod(shape)))
    before = process.memory_info().rss, len(process.open_files())
    rasters = [RawRaster(extent_of(Storage(), str(path)), 0, shape, "u1") for _ in range(100)]
    for raster in rasters:
        raster.read(np.s_[0:2, 0:2, 0:2])
    sparse = RawRaster(extent_of(Storage(), str(path)), 0, (64, 64, 16_384), "u1")
    sparse.read(np.s_[0:64, 0:64, 0:8])
    assert process.memory_info().rss - before[0] < 40 << 20
    assert len(process.open_files()) - before[1] <= 64


DECODING = """
import sys, time, numpy as np
from keras_stream.storage.derived import DerivedOfEach
from keras_stream.storage.local import Storage
from keras_stream.storage.rasters import decoded_once

def decode():
    open(sys.argv[1] + ".started", "w").close()
    time.sleep(0.3)
    return np.full((2, 2, 1), 7)

decoded_once(DerivedOfEach().of(Storage(), sys.argv[1]), "what", decode)
"""


def test_one_of_all_threads_and_processes_decodes(tmp_path):
    (path := tmp_path / "file").touch()
    store, calls = DerivedOfEach().of(Storage(), str(path)), []

    def decode():
        calls.append(time.sleep(0.05))
        return np.zeros((2, 2, 1))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: decoded_once(store, "other", decode), range(4)))
    with start_script(tmp_path, DECODING, str(path)) as other:
        while other.poll() is None and not (tmp_path / "file.started").exists():
            time.sleep(0.01)
        assert decoded_once(store, "what", decode).read(np.s_[0:1, 0:1]).item() == 7
    assert len(calls) == 1
