import textwrap

import pytest

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.errors import UsageError


class Folder:
    """A user's folder, with short ways to fill and load it."""

    def __init__(self, path):
        self.path = path

    def write(self, name, content=""):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return file

    def load(self, toml, **options):
        return Catalog.load([self.write("run.toml", toml)], **options)

    def refusal(self, toml, **options):
        with pytest.raises(UsageError) as caught:
            self.load(toml, **options)
        return str(caught.value)

    def reopen(self, catalog):
        catalog.save(self.path / "catalog")
        return Catalog.open(self.path / "catalog")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = (tmp_path / "my project").resolve()
    path.mkdir()
    monkeypatch.chdir(path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return Folder(path)
