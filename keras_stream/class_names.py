"""Which part of a sample the class names of a source are about."""

from keras_stream._util.trees import TreePath
from keras_stream.parts import Role, Y
from keras_stream.source import Source


def class_names_by_path(source: Source) -> dict[TreePath, list[str]]:
    """The class names of each label that has some."""
    names = source.class_names
    if isinstance(names, dict):
        return {(1, output): list(own) for output, own in names.items()}
    return {class_path(source): list(names)} if names else {}


def class_path(source: Source) -> TreePath:
    """The part that a plain list of class names is about."""
    return next((path for path, part in source.parts.items() if part.role is Role.BOX_CLASSES), Y)
