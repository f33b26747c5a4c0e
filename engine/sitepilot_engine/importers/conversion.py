"""What the importers have in common."""

from typing import NamedTuple


class Conversion(NamedTuple):
    toml_text: str
    table_files: dict[str, str]  # the content, by file name in the TOML file's directory
    unresolved: list[str]  # what the user must resolve before the TOML file loads


def format_comment(text: str) -> str:
    """Return `text` as a one-line TOML comment, with unprintable characters replaced by spaces."""
    return "# " + "".join(character if character.isprintable() else " " for character in text).strip() + "\n"
