"""Makes names and numbers fit to show to a person."""


def printable(text: object) -> str:
    """Spell out control characters, so that a file name cannot steer a terminal or hide text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def in_bytes(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.{0 if unit == 'bytes' else 1}f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
