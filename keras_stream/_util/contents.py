"""What can be wrong with a file of any kind, such as a pointer or an error page in its place."""

import re

_STAND_INS = {
    rb"\Z": "empty (0 bytes)",
    rb"version https://(git-lfs|hawser)\.": "a Git LFS pointer. Run `git lfs pull`",
    rb"(\.\./)*(\.git)?/annex/objects/": "a git-annex pointer. Run `git annex get`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|error)": (
        "HTML or XML, as a failed download often is. Fetch it again"
    ),
}


def stand_in(head: bytes) -> str | None:
    """What a file that starts so is, and the fix, to follow "the file is"."""
    return next((what for start, what in _STAND_INS.items() if re.match(start, head[:256])), None)


def is_pointer(text: str) -> bool:
    """True if a text stands in for a file. Unlike other kinds, text may be empty or be HTML."""
    return text.startswith(("version https://git-lfs.", "/annex/objects/"))


DAMAGE = "damage"
"""The topic of a warning that is given for each file that it is about."""


def may_be_damaged(doubt: str) -> str:
    """The warning for a file that is read despite a doubt, to follow its name."""
    return f"is read, but may be damaged ({doubt}). Check it, or replace it."
