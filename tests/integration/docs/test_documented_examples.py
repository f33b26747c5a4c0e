"""Every configuration and command line in the documentation is valid."""

import re
import shlex
import tomllib
from itertools import takewhile

import click
import pytest
import tomli_w

from sitepilot.cli.main import main
from sitepilot_engine.catalog.catalog import Catalog
from sitepilot_engine.catalog.placeholder_syntax import find_placeholder_names
from sitepilot_engine.config.file_schema import FileKeys, GroupKeys, PolicyKeys, SiteKeys, SweepKeys
from sitepilot_engine.errors import ConfigError
from tests.support.documentation import DOCUMENTATION_PAGES, REPOSITORY_ROOT, extract_code_blocks, strip_code_blocks

parametrize_pages = pytest.mark.parametrize(
    "page", DOCUMENTATION_PAGES, ids=lambda page: str(page.relative_to(REPOSITORY_ROOT))
)


def parse_example(text):
    """Return the TOML `text` as a whole file's tables. It may have only some keys of a site, group or policy."""
    tables = tomllib.loads(text)
    if tables.keys() <= set(FileKeys.__struct_fields__):
        return tables
    if tables.keys() <= set(PolicyKeys.__struct_fields__):
        return {"policy": tables}
    if tables.keys() <= set(SiteKeys.__struct_fields__):
        return {"sites": {"site": tables}}
    return {"tasks": [{"name": "group", "command": "true"} | tables]}


def create_prerequisites(directory, tables):
    """Create the CSV files and inputs that `tables` refers to in `directory`, and add its undefined sites."""
    groups = tables.get("tasks", [])
    inputs = [entry for group in groups for entry in group.get("inputs", [])]
    sources = [entry["source"] if isinstance(entry, dict) else entry for entry in inputs]
    paths = [source for source in sources if not source.startswith(("@", "/"))]
    sweeps = {name: values for group in groups for name, values in group.get("sweep", {}).items()}
    paths += [values["glob"] for values in sweeps.values() if isinstance(values, dict) and "glob" in values]
    for path in paths:
        file = directory / re.sub(r"\{.*?\}|\*+", "1", path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    texts = [text for group in groups if "table" in group for text in [group["command"], *group.get("outputs", [])]]
    columns = sorted(filter(str.isidentifier, find_placeholder_names(*texts) - sweeps.keys() - {"cores"}))
    for group in groups:
        if "table" in group:
            (directory / group["table"]).write_text(f"{','.join(columns)}\n{','.join('1' * len(columns))}\n")
        for site in [*group.get("sites", []), *group.get("on", {})]:
            tables.setdefault("sites", {}).setdefault(site, {})


@parametrize_pages
def test_toml_examples_load(page, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for index, text in enumerate(extract_code_blocks(page, "toml")):
        (directory := tmp_path / str(index)).mkdir()
        create_prerequisites(directory, tables := parse_example(text))
        (directory / "example.toml").write_text(tomli_w.dumps(tables))
        assert Catalog.load_sites([directory / "example.toml"]).plan.sites


def test_invalid_toml_example_is_rejected(tmp_path):
    (tmp_path / "example.toml").write_text(tomli_w.dumps(parse_example("walltme = '5m'")))
    with pytest.raises(ConfigError, match="walltme"):
        Catalog.load_sites([tmp_path / "example.toml"])


@parametrize_pages
def test_command_line_examples_parse(page):
    for text in extract_code_blocks(page, "sh", "bash", "console"):
        for line in re.findall(r"(?:^|\$ |&& |bin/|-m )sitepilot (\w.*)", text.replace("\\\n", ""), re.MULTILINE):
            subcommand, *args = takewhile(lambda word: word[:1] not in tuple("|>&;"), shlex.split(line, comments=True))
            main.commands[subcommand].make_context(subcommand, args)


@parametrize_pages
def test_prose_names_only_existing_subcommands_and_options(page):
    for subcommand, rest in re.findall(r"`sitepilot ([a-z]+)\b([^`]*)`", strip_code_blocks(page)):
        command = main.commands[subcommand]
        options = {name for param in command.get_params(click.Context(command)) for name in param.opts}
        assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", rest.partition(" | ")[0])) <= options, subcommand


@parametrize_pages
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", strip_code_blocks(page))
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_every_key_and_option_is_documented():
    keys = [key for struct in (PolicyKeys, SiteKeys, GroupKeys, SweepKeys) for key in struct.__struct_encode_fields__]
    configuration, commands = (
        (REPOSITORY_ROOT / "docs" / name).read_text() for name in ("configuration.md", "commands.md")
    )
    assert not [key for key in keys if f"`{key}" not in configuration]
    options = [
        param for subcommand in main.commands.values() for param in subcommand.params if isinstance(param, click.Option)
    ]
    assert not [option.opts for option in options if not any(name in commands for name in option.opts)]
