"""Converts other tools' files to TOML."""

from collections.abc import Sequence
from pathlib import Path

from sitepilot_engine.errors import InvalidActionError
lazy from sitepilot_engine.importers.conversion import Conversion
lazy from sitepilot_engine.importers.dagman.converter import convert_dag_file
lazy from sitepilot_engine.importers.swift.converter import convert_swift_files


def import_files(input_paths: Sequence[Path], output_path: Path | None) -> Conversion:
    """Convert one DAG file, or Swift's files, and write the result to `output_path`. No file is overwritten.

    Tables are written beside `output_path` or, if it is None, to the current directory.
    """
    output_directory = output_path.parent if output_path else Path()
    if output_path and output_path.is_file():
        raise InvalidActionError(f"{output_path} already exists. Pass a new path to --output, or delete the file.")
    if not any(path.suffix.lower() == ".dag" for path in input_paths):
        conversion = Conversion(convert_swift_files(input_paths), {}, [])
    elif len(input_paths) == 1:
        conversion = convert_dag_file(input_paths[0], output_directory)
    else:
        raise InvalidActionError("Import one DAG file at a time. Its submit files are found from its JOB lines.")
    tables = {output_directory / name: text.encode() for name, text in conversion.table_files.items()}
    for path, content in tables.items():
        if path.exists() and path.read_bytes() != content:
            raise InvalidActionError(f"{path} already exists, with other content. Rename or delete it.")
    for path, content in tables.items():
        path.write_bytes(content)
    if output_path:
        output_path.write_text(conversion.toml_text)
    return conversion
