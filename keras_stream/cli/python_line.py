"""Spells a call to the library, for the user to paste."""


class Code(str):
    """Text that is Python already."""

    def __repr__(self) -> str:
        return str(self)


def call(name: str, *arguments: object, **keywords: object) -> Code:
    spelled = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in keywords.items())]
    return Code(f"ks.{name}({', '.join(spelled)})")
