"""A folder, table or pattern of files, with the options that it needs to load."""

import dataclasses
from typing import Any, Self

from keras_stream.cli.python_line import Code, call
from keras_stream.data.detect import FileSet
from keras_stream.data.images.reader import ImageOptions, size_facts
from keras_stream.loader.pipeline import Failure, Pipeline
from keras_stream.source import Reading

USUAL_IMAGE_SIZE = (224, 224)
_MOST_TRIED = 64


@dataclasses.dataclass
class FileData(FileSet):
    path: str
    columns: tuple[str, list[str], str | None] | None = None
    """For a table: the path column, the label columns and the folder of the files."""
    is_folder: bool = False

    @classmethod
    def of(cls, files: FileSet, path: str, **more: Any) -> Self:
        own = {field.name: getattr(files, field.name) for field in dataclasses.fields(files)}
        return cls(**{**own, "verbose": True}, path=path, **more)

    def batch_options(self, size: tuple[int, int] | None = None) -> dict[str, Any]:
        """What gives all images one size: the one asked for, else the one they have."""
        if self.kind != "images":
            return {}
        return {
            "image_size": size or size_facts(self.headers, ImageOptions())[0] or USUAL_IMAGE_SIZE
        }

    def misfits(self) -> list[Failure]:
        """Files that do not load with the rest, among some of those whose header leaves it open."""
        doubtful = [it.sample for it in self.looked_at if self._in_doubt(it.header)]
        pipeline, found = Pipeline(self.source(**self.batch_options()), skip=True), []
        for index in doubtful[:: 1 + len(doubtful) // _MOST_TRIED]:
            try:
                pipeline.sample(index, Reading())
            except Exception as error:
                found.append(pipeline.failure(index, error))
        return found

    def _in_doubt(self, header: Any) -> bool:
        if header is None or self.kind == "audio":
            return False
        if self.kind == "arrays" or self.masks is not None or self.needed:
            return True
        return bool(header.format == "TIFF" or header.dtype.kind != "u")

    def python(self, size: tuple[int, int] | None = None, **more: Any) -> str | None:
        """`None` for a table of array files, which no sequence reads, and for a remote pattern."""
        keywords = {**self.batch_options(size), **self.needed, **more}
        if self.pairing is not None:
            images, masks, suffix, complete = self.pairing
            keywords |= {"mask_suffix": suffix} if suffix else {}
            keywords |= {} if complete else {"on_error": "skip"}
            return call("SegmentationSequence", images, masks, **keywords)
        if self.kind == "arrays":
            labels = {"labels": "inferred"} if self.labels else {}
            return None if self.columns else call("ArrayFilesSequence", self.path, **labels, **more)
        kind = "Image" if self.kind == "images" else "Audio"
        if self.is_folder:
            unlabelled = {} if self.labels else {"labels": None}
            return call(f"{kind}FolderSequence", self.path, **unlabelled, **keywords)
        if self.columns is None:
            if self.paths[0] == self.path:
                return call(f"{kind}ListSequence", [self.path], **keywords)
            matches = Code(f"sorted(glob.glob({self.path!r}, recursive=True))")
            line = call(f"{kind}ListSequence", matches, **keywords)
            return None if self.paths.storage.is_remote else line
        path_column, names, directory = self.columns
        if directory is not None:
            keywords = {"directory": directory, **keywords}
        named = [names] if names[1:] else names
        return call(f"{kind}ListSequence.from_table", self.path, path_column, *named, **keywords)
