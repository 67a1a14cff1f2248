"""Every sample in a folder or a set of shards is read, or an error says why not."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import keras_stream as ks
from keras_stream.errors import DataError
from tests.support.caps import capped
from tests.support.helpers import ORDERED, as_bytes, image_folder, photo, read, save_image
from tests.support.tables import archived, tar, whole

HEIC = b"\0\0\0\x18ftypheic" + bytes(64)


@pytest.fixture
def photos(tmp_path):
    return image_folder(tmp_path / "photos", {"a": 2, "b": 2})


def images(path, **options):
    return ks.ImageFolderSequence(path, **{"image_size": 8, **ORDERED, **options})


def names(seq):
    return [Path(path).name for path in seq.file_paths]


def test_images_with_odd_extensions_are_read_and_side_files_are_not(photos):
    odd = ["000.png.1", "x.2021", "x.dat", "x.jpg?w=3", "x.jpg_large"]
    for name in (*odd, "000.png.bak", "000.png~", "y.jpg.part", "001.tif.ovr"):
        save_image(photos / "a" / name, photo(), format="JPEG")
    for name in ("README.md", "labels.csv", "000.json", "000.xml", "000.pts", "Thumbs.db", "notes"):
        (photos / "a" / name).write_text("BMW")
    for number in range(20):
        (photos / f"a/{number}.dat").write_text("no image")
    seq = images(photos)
    assert names(seq) == [*sorted(["000.png", "001.png", *odd]), "002.png", "003.png"]
    assert len(seq[0][0]) == 9


@pytest.mark.parametrize("name", ["a/x.heic", "a/x.photo", "a/x", "a/x.png.gz", "c/x.HEIC"])
def test_a_photo_that_cannot_be_read_is_refused(photos, name):
    (photos / name).parent.mkdir(exist_ok=True)
    (photos / name).write_bytes(HEIC)
    for options in ({}, {"labels": None}):
        with pytest.raises(DataError, match=f"{name}.*on_error"):
            images(photos, **options)
    with pytest.warns(ks.KerasStreamWarning, match="They are left out"):
        assert images(photos, labels=None, on_error="skip").num_samples == 4
    with pytest.raises(DataError, match=name):
        ks.SegmentationSequence(photos, photos, **ORDERED)
    assert images(photos, class_names=["b"]).num_samples == 2


def test_a_class_of_unknown_files_is_refused(photos):
    (photos / "c").mkdir()
    for number in range(3):
        (photos / f"c/{number}.czi").write_bytes(b"ZISRAWFILE")
    with pytest.raises(DataError, match=r"class folder 'c'.*on_error"):
        images(photos)


def test_copies_and_a_logo_are_no_error(photos):
    for name, remark in (("a/000.cr2", "for copies"), ("b/logo.svg", "for side files")):
        (photos / name).write_bytes(b"?")
        with pytest.warns(ks.KerasStreamWarning, match=remark):
            assert images(photos).num_samples == 4
        (photos / name).unlink()


def test_most_files_may_not_lie_beside_the_classes(tmp_path):
    with pytest.raises(ValueError, match=r"5 images but only 1 in class folders.*labels=None"):
        images(image_folder(tmp_path, {".": 5, "thumbs": 1}))


def test_sound_arrays_and_text_with_odd_names(tmp_path):
    (folder := tmp_path / "a").mkdir()
    for name in ("0.wav", "1.au", "2.take"):
        soundfile.write(folder / name, np.zeros(8), 8000, format="AU" if "au" in name else "WAV")
    assert len(ks.AudioFolderSequence(tmp_path, **ORDERED)[0][0]) == 3
    for name in ("3.npy", "4.features"):
        with open(folder / name, "wb") as file:
            np.save(file, np.ones(2))
    assert ks.ArrayFilesSequence(tmp_path, **ORDERED)[0][0].shape == (2, 2)
    (folder / "5.txt").write_text("ab")
    (folder / "6.text").write_text("cd")
    assert ks.TextFolderSequence(tmp_path, **ORDERED)[0][0].tolist() == ["ab", "cd"]
    (folder / "7.txt.gz").write_bytes(gzip.compress(b"ef"))
    with pytest.raises(DataError, match=r"7\.txt\.gz"):
        ks.TextFolderSequence(tmp_path, **ORDERED)
    seq = ks.TokenSequence(
        tmp_path, 5, tokenizer=lambda text: list(text.encode()), end_token=False, **ORDERED
    )
    assert bytes(seq[0][1][0].tolist()) == b"bcdef"


def test_links_that_lead_to_nothing_new_are_passed_over(photos, tmp_path):
    expected = as_bytes(images(photos))
    (tmp_path / "notes").mkdir()
    for name, target in {"a/up": photos, "a/self": photos / "a", "b/n": tmp_path / "notes"}.items():
        (photos / name).symlink_to(target)
    (photos / "all").symlink_to(tmp_path)
    assert as_bytes(images(photos)) == as_bytes(images(photos, follow_links=False)) == expected


def test_a_folder_that_links_reach_twice_is_read_once(photos, tmp_path):
    more = image_folder(tmp_path / "more", {"deep": 3})
    for name, target in {"a/x": more, "a/y": more, "a/z": more / "deep"}.items():
        (photos / name).symlink_to(target)
    assert images(photos, follow_links=False).num_samples == 4
    assert images(photos).labels.tolist() == [0] * 5 + [1] * 2
    assert images(photos, follow_links=True, labels=None).num_samples == 7
    for side in ("images", "masks"):
        (tmp_path / side).mkdir()
        (tmp_path / side / "x").symlink_to(shutil.copytree(more, tmp_path / f"all {side}"))
    assert ks.SegmentationSequence(tmp_path / "images", tmp_path / "masks").num_samples == 3
    (photos / "b/x").symlink_to(more)
    with pytest.raises(DataError, match="in two classes"):
        images(photos)
    assert images(photos, follow_links=False).num_samples == 4


def test_a_link_within_a_class_does_not_rename_its_folder(photos):
    image_folder(photos / "a", {"m": 1, "v2": 1, ".store": 1})
    expected = list(images(photos).file_paths)
    (photos / "a/latest").symlink_to("v2")
    assert list(images(photos).file_paths) == expected
    (photos / "a/shown").symlink_to(".store")
    assert images(photos).num_samples == len(expected) + 1


def test_classes_that_a_download_holds_twice(photos):
    inner = image_folder(photos / "photos", {"a": 2, "b": 2})
    with pytest.raises(ValueError, match=r"'photos' in .* once more.*class_names"):
        images(photos)
    assert images(inner).num_samples == images(photos, class_names=["a", "b"]).num_samples == 4


@pytest.mark.parametrize("name", ["c.zip", "a/more.tar.gz"])
def test_an_archive_that_may_not_be_unpacked_is_pointed_out(photos, name):
    for unpacked in ("a.zip", "b/b.tgz", "photos.zip"):
        (photos / unpacked).touch()
    assert images(photos).num_samples == 4
    (photos / name).touch()
    with pytest.warns(ks.KerasStreamWarning, match=f"1 archive in .*{name}"):
        images(photos)


def test_a_link_to_a_lost_folder_is_refused(photos, tmp_path):
    (photos / "c").symlink_to(tmp_path / "unmounted")
    with pytest.raises(DataError, match="links to nothing"):
        images(photos)


def test_links_repeat_no_rows_of_a_table(tmp_path):
    (tmp_path / "v2").mkdir()
    (tmp_path / "v2/0.csv").write_text("a\n1\n")
    (tmp_path / "latest").symlink_to("v2")
    (tmp_path / "v2/up").symlink_to("..")
    for table in (tmp_path, tmp_path / "**/*.csv"):
        assert ks.TableSequence(table, "a", **ORDERED).num_samples == 1


def test_links_that_fork_at_every_level_end(tmp_path):
    for level in range(30):
        (tmp_path / str(level)).mkdir()
        for name in "xy":
            (tmp_path / f"{level}/{name}").symlink_to(tmp_path / str(level + 1))
    image_folder(tmp_path, {"30": 1})
    with capped():
        assert images(tmp_path / "0", labels=None, follow_links=True).num_samples == 1


def test_folders_past_the_limit_of_depth(tmp_path):
    image_folder(tmp_path, {"d/" * 102: 1})
    for open_it in (images, ks.TableSequence, lambda top: read(top / "**/*.png")):
        with pytest.raises(DataError, match="limit of 100 folders"):
            open_it(tmp_path)


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_of_a_folder_has_that_folders_classes(photos, kind):
    path, expected = archived(photos, kind), images(photos)
    for seq in (images(path), images(path, class_names=["a", "b"]), expected.like(path)):
        assert (seq.class_names, as_bytes(seq)) == (["a", "b"], as_bytes(expected))
    assert images(path, class_names=["photos"]).class_names == ["photos"]
    assert images(archived(photos / "a", kind)).class_names == ["a"]


def test_a_folder_above_the_classes_is_refused(photos, tmp_path):
    with pytest.raises(ValueError, match=r"'a', 'b' are the classes, pass '.*photos'"):
        images(tmp_path)


def write_shard(path, number):
    if path.suffix == ".tar":
        tar(path, {f"{number}.cls": b"1"})
    elif path.suffix == ".npy":
        np.save(path, np.arange(4))
    elif path.suffix == ".tfrecord":
        shutil.move(ks.write_tfrecords([{"n": number}] * 2, path.parent / "new")[0], path)
    else:
        contents = {".csv": b"n\n1\n", ".jsonl": b'{"n": 1}\n', ".bin": bytes([40, 41, 42, 43])}
        path.write_bytes(contents[path.suffix])


OPENERS = {
    "tar": lambda files: ks.WebDatasetSequence(files, "cls", **ORDERED),
    "csv": lambda files: ks.TableSequence(files, "n", **ORDERED),
    "jsonl": lambda files: ks.TableSequence(files, "n", **ORDERED),
    "bin": lambda files: ks.TokenSequence(files, 2, "uint8", **ORDERED),
    "npy": lambda files: ks.ArrayFilesSequence(files, **ORDERED),
    "tfrecord": read,
}


@pytest.mark.parametrize(
    ("name", "first"),
    [
        *((f"data-{{:05}}-of-00003.{ending}", 0) for ending in OPENERS),
        ("data-{:05}-of-00003-5f3e9ab1.jsonl", 0),
        ("data_{}_of_3.csv", 1),
        ("data.{:02}of03.tar", 1),
    ],
)
def test_a_numbered_set_must_be_whole(tmp_path, name, first):
    open_it = OPENERS[name.rpartition(".")[2]]
    paths = [tmp_path / name.format(first + number) for number in range(3)]
    for number, path in enumerate(paths):
        write_shard(path, number)
    assert open_it(tmp_path).num_samples >= 3
    paths.pop(1).unlink()
    for files in (tmp_path, tmp_path / "data*"):
        with pytest.raises(DataError, match=f"2 of 3 shards.*{name.format(first + 1)}"):
            open_it(files)
    digit = len(name.format(0).partition("of")[0].rstrip("-_")) - 1
    chosen = f"{paths[0].name[:digit]}[{first}{first + 2}]{paths[0].name[digit + 1 :]}"
    assert open_it(paths).num_samples == open_it(tmp_path / chosen).num_samples


@pytest.mark.parametrize("ending", ["csv", "jsonl", "tar", "bin", "tfrecord"])
def test_an_empty_file_in_a_numbered_set_is_refused(tmp_path, ending):
    write_shard(tmp_path / f"data-00001-of-00002.{ending}", 1)
    (tmp_path / f"data-00000-of-00002.{ending}").touch()
    with pytest.raises(DataError, match=r"(?s)(?=.*00000-of)(?=.*0 bytes)"):
        OPENERS[ending](tmp_path)


def test_a_gap_in_shards_without_a_total_is_pointed_out(tmp_path):
    for number in (0, 1, 3):
        write_shard(tmp_path / f"shard-{number:06}.tar", number)
        write_shard(tmp_path / f"part-{number:05}.csv", number)
    with pytest.warns(ks.KerasStreamWarning, match="gaps: 'shard-000002.tar'"):
        OPENERS["tar"](tmp_path)
    assert OPENERS["csv"](tmp_path).num_samples == 3


def test_shards_in_a_subfolder_are_not_passed_over(tmp_path):
    for folder in (tmp_path, tmp_path / "more"):
        ks.write_tfrecords([{"n": 1}], folder)
    with pytest.raises(DataError, match="subfolder 'more'"):
        read(tmp_path)
    assert read(tmp_path / "**/*.tfrecord").num_samples == 2


def test_tables_and_shards_with_odd_names(tmp_path):
    for number, name in enumerate(
        ["0.parquet", "1.parquet.gzip", "2", "3.parquet", "3.parquet.copy"]
    ):
        pq.write_table(pa.table({"n": [number]}), tmp_path / name)
    for name in ("0.tar", "1.wds"):
        tar(tmp_path / name, {"a.cls": b"1"})
    assert whole(OPENERS["csv"](tmp_path))[0].tolist() == [0, 1, 2, 3]
    assert OPENERS["tar"](tmp_path).num_samples == 2
    (tmp_path / "4.parquet.zip").touch()
    with pytest.raises(DataError, match=r"4\.parquet\.zip"):
        OPENERS["csv"](tmp_path)


def test_an_empty_first_shard(tmp_path):
    tar(tmp_path / "0.tar", {})
    tar(tmp_path / "1.tar", {"README": b"no sample"})
    tar(tmp_path / "2.tar", {"a.txt": b"one", "a.bin": b"raw"})
    assert whole(ks.WebDatasetSequence(tmp_path, "txt", **ORDERED))[0].tolist() == ["one"]


def test_raw_tokens_named_npy(tmp_path):
    np.arange(5, 105, dtype="uint32").tofile(path := tmp_path / "part-0.npy")
    with pytest.raises(ValueError, match="dtype="):
        ks.TokenSequence(path, 8)
    x = ks.TokenSequence(path, 8, dtype="uint32", **ORDERED)[0][0]
    np.testing.assert_array_equal(x[0], np.memmap(path, "uint32", "r")[:8])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((name, "n\n2\n") for name in ("day2.txt", "day2", "day1.csv.1", "sub/monday.dat")),
        ("day2.xlsx", "PK"),
        ("day2.json", '{"n": 2}'),
    ],
)
def test_a_part_of_a_table_with_another_ending_is_refused(tmp_path, name, content):
    (tmp_path / "sub").mkdir()
    for harmless in ("day1.csv", "day1.xlsx", "day1.csv.dvc", "day3.csv.tmp", "day4.log"):
        (tmp_path / harmless).write_text("n\n1\n")
    for side in ("description.txt", "metadata.json", "sub/1.wav"):
        (tmp_path / side).write_text("{}")
    (tmp_path / "lost.txt").symlink_to("nothing")
    assert OPENERS["csv"](tmp_path).num_samples == 1
    (tmp_path / name).write_text(content)
    with pytest.raises(DataError, match=f"{name}', which look like further parts"):
        OPENERS["csv"](tmp_path)
    assert OPENERS["csv"](tmp_path / "*.csv").num_samples == 1


@pytest.mark.parametrize(
    ("ending", "packed"), [("csv", "csv.gz"), ("tar", "tgz"), ("tfrecord", "tfrecord.gz")]
)
def test_a_file_beside_its_packed_copy_is_not_read_twice(tmp_path, ending, packed):
    write_shard(plain := tmp_path / f"a.{ending}", 0)
    once = OPENERS[ending](plain).num_samples
    (copy := tmp_path / f"a.{packed}").write_bytes(gzip.compress(plain.read_bytes()))
    for files in (tmp_path, tmp_path / "a*"):
        with pytest.raises(DataError, match="read twice"):
            OPENERS[ending](files)
    assert OPENERS[ending](tmp_path / f"*.{ending}").num_samples == once
    assert OPENERS[ending]([plain, copy]).num_samples == 2 * once


def test_a_year_is_no_total_and_brackets_in_a_folder_are_no_pattern(tmp_path):
    (folder := tmp_path / "sales [v2]").mkdir()
    for week in (1, 2):
        write_shard(folder / f"week_{week}_of_2024.csv", week)
    assert OPENERS["csv"](folder).num_samples == OPENERS["csv"](folder / "*.csv").num_samples == 2


@pytest.mark.parametrize("ending", ["csv", "tar"])
def test_a_part_that_is_marked_as_no_data_is_named(tmp_path, ending):
    write_shard(part := tmp_path / f"a.{ending}", 0)
    (tmp_path / "_SUCCESS").touch()
    once = OPENERS[ending](tmp_path).num_samples
    (marked := tmp_path / f"_b.{ending}").write_bytes(part.read_bytes())
    with pytest.warns(ks.KerasStreamWarning, match=marked.name):
        assert OPENERS[ending](tmp_path).num_samples == once
    assert OPENERS[ending]([part, marked]).num_samples == 2 * once
