"""Builds configuration files for tests, and loads them into catalogs."""

import json
import textwrap

import pytest

from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.errors import UsageError


def make_task_group(name="t", command="true", **keys):
    """Return the TOML text of one [[tasks]] table."""
    pairs = {"name": name, "command": command, **keys}.items()
    return "[[tasks]]\n" + "".join(f"{key} = {_format_inline_value(value)}\n" for key, value in pairs)


def _format_inline_value(value):
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{_format_inline_value(key)} = {_format_inline_value(item)}" for key, item in value.items())
            + "}"
        )
    return json.dumps(value, ensure_ascii=False)


def make_range(first, last, **extra_keys):
    return {"from": first, "to": last, **extra_keys}


def list_task_parameters(catalog, name="t"):
    return [catalog.get_parameters(name, number) for number in range(1, catalog.count_tasks(name) + 1)]


def get_task_spec(catalog, name="t", number=1, site="local"):
    return catalog.build_task_spec(name, number, site)


class ProjectDirectory:
    """A directory of configuration files, with methods that write and load them."""

    def __init__(self, path):
        self.path = path

    def write_file(self, name, content=""):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return file

    def load_catalog(self, toml_text, **options):
        return Catalog.load([self.write_file("run.toml", toml_text)], **options)

    def get_load_error(self, toml_text, **options):
        with pytest.raises(UsageError) as exception_info:
            self.load_catalog(toml_text, **options)
        return str(exception_info.value)

    def save_and_reopen(self, catalog):
        catalog.save(self.path / "catalog")
        return Catalog.open(self.path / "catalog")


@pytest.fixture
def project(tmp_path, monkeypatch):
    path = (tmp_path / "my project").resolve()
    path.mkdir()
    monkeypatch.chdir(path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return ProjectDirectory(path)
