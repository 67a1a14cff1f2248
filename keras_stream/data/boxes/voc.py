"""Pascal VOC's XML files, one for each image."""

from xml.etree import ElementTree

from keras_stream.data.boxes.annotations import Objects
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
        name = (root.findtext("filename") or "").strip().replace("\\", "/").rpartition("/")[2]
        height, width = (int(float(root.findtext(f"size/{it}") or 0)) for it in ("height", "width"))
        objects = root.findall("object")
        corners = [[float(_text(it, f"bndbox/{tag}")) for tag in _CORNERS] for it in objects]
        return name, Objects((height, width), corners, [_text(it, "name") for it in objects])
    except (ElementTree.ParseError, ValueError, LookupError, OverflowError) as error:
        return name, Objects(problem=f"{path!r} is no Pascal VOC file ({error})")


def _text(element: ElementTree.Element, path: str) -> str:
    if not (text := (element.findtext(path) or "").strip()):
        raise ValueError(f"an object has no <{path}>")
    return text
