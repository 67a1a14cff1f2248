"""The folder that results are written to."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from keras_stream._util.checks import check_choice
from keras_stream._util.files import atomic_file
from keras_stream.errors import ArgumentError, Fix
from keras_stream.formats.nifti import was_written_here
from keras_stream.source import Source
from keras_stream.sources.volumes.source import VolumeSource
from keras_stream.stitching import scans
from keras_stream.stitching.names import scene_names
from keras_stream.stitching.outputs import Result
from keras_stream.stitching.sinks import Form, Stored, Write, npy_file, open_npy

_NPY, _NIFTI = "npy", ("nii.gz", "nii")


class Folder:
    """Gives each result a file, and never one that holds data."""

    def __init__(self, out: str | os.PathLike[str], source: Source, file_format: str | None):
        check_choice("file_format", file_format, (None, _NPY, *_NIFTI))
        self.path, self._source = Path(out).expanduser(), source
        is_a_file = self.path.is_file() or self.path.name.endswith((".npy", ".nii", ".nii.gz"))
        if (is_a_file and not self.path.is_dir()) or "://" in str(out) or not str(out):
            raise ArgumentError(
                f"With `tile`, `out` must be a local folder, which gets a file for each scene. "
                f"Received: out={out!r}."
            )
        everything, stems = range(len(source)), None
        if isinstance(source, VolumeSource):
            stems = [source.case_name(index) for index in everything]
        elif file_format in _NIFTI:
            raise ArgumentError(
                f"file_format={file_format!r} needs the grid of a scan, which only a "
                "`VolumeSequence` has. Leave it out for `.npy` files."
            )
        self._format = file_format or (_NIFTI[0] if stems else _NPY)
        # From all of the source, so that the sides of a split, and hosts, can share the folder.
        self._names = scene_names([source.key(index) for index in everything], stems)

    def path_of(self, scene: int, result: Result) -> Path:
        ending = self._format if result.layout.is_map else _NPY
        return self.path / f"{self._names[scene]}{result.suffix}.{ending}"

    def prepare(self, scenes: Sequence[int], results: Sequence[Result]) -> None:
        """Make the folder, unless a result would take the place of data."""
        paths = [self.path_of(scene, result) for scene in scenes for result in results]
        for path in paths:
            twin = path.with_suffix("" if path.suffix == ".gz" else ".nii.gz")
            if path.suffix != ".npy" and twin.exists():
                raise ArgumentError(
                    f"A prediction would lie beside {str(twin)!r}, and of two such files ITK reads "
                    "the voxels of the plain one for both. Remove that file.",
                    Fix("out", purpose="with another folder"),
                )
        if taken := [path for path in paths if path.exists()]:
            data = set(map(_identity, self._source.files_read()))
            for path in taken:
                is_ours = path.is_file() and (path.suffix == ".npy" or was_written_here(str(path)))
                if _identity(path) in data or not is_ours:
                    what = "this sequence reads" if is_ours else "is no earlier prediction"
                    raise ArgumentError(
                        f"A prediction would replace {str(path)!r}, which {what}.",
                        Fix("out", purpose="with another folder"),
                    )
        self.path.mkdir(parents=True, exist_ok=True)

    def stored(self, scene: int, result: Result) -> Stored:
        path = self.path_of(scene, result)
        if path.suffix == ".npy":
            return Stored(path, open_npy)
        return Stored(path, functools.partial(scans.read_nifti, channel_axis=result.channel_axis))

    @contextlib.contextmanager
    def writing(self, scene: int, result: Result, blended: Form) -> Iterator[Write]:
        """What takes the blended pixels. The file appears if the block ends without an error."""
        path = self.path_of(scene, result)
        if path.suffix == ".npy":
            with atomic_file(path) as file:
                yield result.finishing(npy_file(result.form_of(blended), file).write)
            return
        assert isinstance(self._source, VolumeSource)
        grid, own_grid = self._source.grids(scene)
        grid = scans.finer(grid, result.layout.finer)
        if result.classes is None:
            writing = scans.values_to_nifti(path, blended, grid, own_grid)
        else:
            writing = scans.classes_to_nifti(path, blended, grid, own_grid, result.classes)
        with writing as write:
            yield write


def _identity(path: str | Path) -> tuple[int, int] | None:
    """What is the same for all spellings of a file and all links to it; `None` if not local."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino
