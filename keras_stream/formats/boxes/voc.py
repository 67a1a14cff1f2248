"""Pascal VOC's XML files, one for each image."""

from xml.etree import ElementTree

from keras_stream.formats.boxes.annotations import Objects, bare_name
from keras_stream.media.boxes import turned_sides
from keras_stream.storage.listing import FileKind

VOC_FILES = FileKind("XML file", (".xml",))
IMAGE_FOLDERS = ("", "../JPEGImages", "../images", "../Images", "..")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def parse(content: bytes, path: str) -> tuple[str, Objects]:
    """The name that the file gives its image, and its objects without their parts."""
    name = ""
    try:
        root = ElementTree.fromstring(content.strip())
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, and not <annotation>")
        name = bare_name((root.findtext("filename") or "").strip())
        height, width = (
            int(float(root.findtext(f"size/{side}") or 0)) for side in ("height", "width")
        )
        objects = root.findall("object")
        corners = list(map(_corners, objects))
        return name, Objects(
            (height, width), corners, [_text(element, "name") for element in objects]
        )
    except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
        return name, Objects(problem=f"{path!r} is no Pascal VOC file ({error})")


def _corners(element: ElementTree.Element) -> list[float]:
    left, top, right, bottom = (float(_text(element, f"bndbox/{tag}")) for tag in _CORNERS)
    turn = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)
    if not turn:
        return [left, top, right, bottom]
    width, height = turned_sides(right - left, bottom - top, turn)
    across, down = left + right, top + bottom
    return [(across - width) / 2, (down - height) / 2, (across + width) / 2, (down + height) / 2]


def _text(element: ElementTree.Element, path: str) -> str:
    text = (element.findtext(path) or "").strip()
    if not text:
        raise ValueError(f"an object has no <{path}>")
    return text
