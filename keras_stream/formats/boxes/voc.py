"""Pascal VOC's XML files, one for each image, and its lists of subsets."""

import codecs
import math
import os
import re
from collections.abc import Container, Iterator
from xml.etree import ElementTree

from keras_stream.formats.boxes.annotations import Objects, bare_name, declared_size
from keras_stream.media.boxes import turned_sides
from keras_stream.storage.odd_files import FileKind

VOC_FILES = FileKind("XML file", (".xml",))
IMAGE_FOLDERS = ("", "../JPEGImages", "../images", "../Images", "../data", "..")
_BOXES = ("bndbox", "robndbox")
_TURNED = ("cx", "cy", "w", "h", "angle")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_ENCODING = re.compile(rb"""\s*<\?xml[^>]*?encoding\s*=\s*["']([\w.-]+)""")
# Chinese files use letters past the set that they declare, and .NET declares UTF-16 for UTF-8.
_MEANT = {"gb2312": "gb18030", "gbk": "gb18030", "ascii": "utf-8", "utf-16": "utf-8"}
_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_FLAG = re.compile(r"\s(-1|0|1)$")
_MOST_LEVELS = 32


def parse(content: bytes, path: str) -> tuple[str, Objects]:
    """The name that the file gives its image, and its objects without their parts."""
    name = ""
    try:
        root = _tree(_decoded(content))
        name = bare_name((root.findtext("filename") or "").strip())
        size = declared_size(*(root.findtext(f"size/{side}") for side in ("height", "width")))
        objects = list(_objects(root))
        return name, Objects(size, [box for box, _ in objects], [kind for _, kind in objects])
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        return name, Objects(problem=f"{path!r} is no Pascal VOC file ({error!s:.200})")


def listed_stem(line: str, known: Container[str]) -> str | None:
    """The XML file that a line of a list means. It may have a path, an extension and a flag."""
    if line in known:
        return line
    name = _FLAG.sub("", line).strip().strip('"')
    spellings = (name, bare_name(name))
    stems = (stem for spelling in spellings for stem in (spelling, os.path.splitext(spelling)[0]))
    return next((stem for stem in stems if stem in known), None)


def _decoded(content: bytes) -> str:
    """Tools write paths in their system's encoding, so only the class names must be sound."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    declared = _ENCODING.match(content[:200])
    codec = codecs.lookup(declared[1].decode()).name if declared else "utf-8-sig"
    return content.decode(_MEANT.get(codec, codec), "replace")


def _tree(text: str) -> ElementTree.Element:
    if "<!ENTITY" in text:
        raise ValueError("it declares entities, which can grow without limit; write them out")
    root = ElementTree.fromstring(text.strip())
    if root.tag != "annotation":
        raise ValueError(f"it starts with <{root.tag}>, and not <annotation>")
    level = [root]
    for _ in range(_MOST_LEVELS):
        if not (level := [child for element in level for child in element]):
            return root
    raise ValueError(f"it is nested deeper than the limit of {_MOST_LEVELS} levels")


def _objects(root: ElementTree.Element) -> Iterator[tuple[list[float], str]]:
    """Every box with its class, at any depth. LabelMe keeps objects that were deleted."""
    for element in root.iter():
        if not len(element) or element.tag == "part":
            continue
        boxes = [child for child in element if child.tag in _BOXES]
        if not (boxes or element.tag == "object") or element.findtext("deleted") == "1":
            continue
        if not boxes:
            if not any(inner.tag in _BOXES for inner in element.iter()):
                raise ValueError("an object has no <bndbox>")
            continue
        boxes = element.findall("bndbox") or boxes  # Some sets give an object in both ways.
        name = _text(element, "name")
        if _UNDECODED in name:
            raise ValueError(
                f"the class {name!r} is not in the encoding that the file declares, or else UTF-8"
            )
        turn = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)
        for box in boxes:
            yield _corners(box, turn), name


def _corners(box: ElementTree.Element, turn: float) -> list[float]:
    if box.tag == "robndbox":  # Of roLabelImg, whose angle is in radians.
        x, y, width, height, angle = (float(_text(box, tag)) for tag in _TURNED)
        left, top, right, bottom = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        turn = math.degrees(angle)
    else:
        left, top, right, bottom = (float(_text(box, tag)) for tag in _CORNERS)
    if not turn:
        return [left, top, right, bottom]
    width, height = turned_sides(abs(right - left), abs(bottom - top), turn)
    across, down = left + right, top + bottom
    return [(across - width) / 2, (down - height) / 2, (across + width) / 2, (down + height) / 2]


def _text(element: ElementTree.Element, tag: str) -> str:
    text = (element.findtext(tag) or "").strip()
    if not text:
        raise ValueError(f"<{element.tag}> has no <{tag}>")
    return text
