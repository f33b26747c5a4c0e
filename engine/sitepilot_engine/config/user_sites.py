"""Locates and extends the user's sites.toml. Sites are only appended, which preserves its formatting and comments."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
lazy import tomllib

lazy import platformdirs
lazy import tomli_w

from sitepilot_engine.config import limits
from sitepilot_engine.config.sites import resolve_site
from sitepilot_engine.config.source_location import SourceLocation
from sitepilot_engine.config.text_files import open_text_file
from sitepilot_engine.config.toml_decoder import decode_toml
from sitepilot_engine.formatting import sanitize_text
from sitepilot_engine.model.plan import Site

_LOGIN_HOST_PATTERN = re.compile(r"(login|submit|head|ssh|gateway|access)[-\d]*")


def get_user_sites_path() -> Path:
    return platformdirs.user_config_path("sitepilot") / "sites.toml"


def derive_site_name(host: str) -> str:
    """Return a site name for `host`, such as `midway` for `ada@login2.midway.example.edu`."""
    hostname = host.rpartition("@")[2]
    labels = [hostname] if re.fullmatch(r"[\d.]+", hostname) else hostname.split(".")
    name = next((label for label in labels if not _LOGIN_HOST_PATTERN.fullmatch(label)), labels[0])
    return re.sub(r"\W+", "-", name, flags=re.ASCII).strip("-")[:64] or "here"


class UserSites:
    def __init__(self) -> None:
        self.path = get_user_sites_path()
        self._location = SourceLocation(str(self.path))

    def read_tables(self) -> dict[str, dict[str, Any]]:
        return dict(decode_toml(self._read_text(), self._location).get("sites", {}))

    def resolve_site(self, name: str, table: dict[str, Any]) -> Site:
        return resolve_site(name, table, lambda key: self._location / ".".join(filter(None, ("sites", name, key))))

    def add_site(self, name: str, table: dict[str, Any], notes: Sequence[str]) -> str:
        """Append `table` as [sites.`name`], followed by `notes` as comments. Return the appended text."""
        comments = (f"# {' '.join(sanitize_text(note).splitlines())}\n" for note in notes)
        site_text = tomli_w.dumps({"sites": {name: table}}) + "".join(comments)
        existing_text = self._read_text()
        separator = "\n" * (2 - existing_text.endswith("\n")) if existing_text else ""
        try:
            tomllib.loads(existing_text + separator + site_text)
        except tomllib.TOMLDecodeError:
            raise self._location.build_error(
                f"a table cannot be appended to its `sites`. Add this manually:\n{site_text}"
            ) from None
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(separator + site_text)
        return site_text

    def extend_last_site(self, keys: dict[str, Any]) -> str:
        """Append `keys` to the table that `add_site` has just written. Return their text."""
        text = tomli_w.dumps(keys)
        with self.path.open("a") as file:
            file.write(text)
        return text.strip()

    def _read_text(self) -> str:
        if not self.path.exists():
            return ""
        with open_text_file(self._location, limits.MAX_TOML_BYTES) as file:
            return file.read()
