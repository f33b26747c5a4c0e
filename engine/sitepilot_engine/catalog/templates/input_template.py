"""One entry of a group's `inputs`, other than "@group"."""

import os
from collections.abc import Collection, Mapping

from sitepilot_engine.catalog.templates.placeholders import PathTemplate
from sitepilot_engine.config.file_schema import InputKeys
from sitepilot_engine.model.plan import Input, Value


class InputTemplate:
    def __init__(self, keys: InputKeys, base_directory: str, parameter_names: Collection[str]) -> None:
        self.source = PathTemplate(keys.source, parameter_names)
        self.destination = PathTemplate(keys.path, parameter_names, allows_globs=False) if keys.path else None
        self.is_one_cell = self.source.literals == ["", ""]
        self._base_directory, self._is_writable = base_directory, keys.writable

    def render(self, parameters: Mapping[str, Value]) -> Input | None:
        """Return None for an input that is one empty cell."""
        if self.is_one_cell and not self.source.placeholders[0].render(parameters):
            return None
        destination = self.destination.render(parameters) if self.destination else ""
        return self.build_input(self.source.render(parameters), destination)

    def build_input(self, path: str, destination: str = "") -> Input:
        if path.startswith(("/", "~/")):
            path = os.path.expanduser(path).removeprefix(f"{self._base_directory}/")
        return Input(self._base_directory, path, self.source.is_glob, destination, self._is_writable)
