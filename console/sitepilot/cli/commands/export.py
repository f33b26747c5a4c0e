"""Subcommands that generate a file: reports, imported configuration, the JSON Schema and completion scripts."""

from pathlib import Path

import click
lazy from click.shell_completion import get_completion_class

from sitepilot.cli.options import FILE_PATH, format_examples, run_option
from sitepilot.cli.terminal import print_error, print_json, print_line
lazy from sitepilot.report.files import write_report_file
lazy from sitepilot_engine.api.dry_run import get_json_schema
lazy from sitepilot_engine.api.importing import import_files
lazy from sitepilot_engine.api.runs import open_run


@click.command("report", epilog=format_examples("report", "report -o attempts.csv"))
@click.option("-o", "--output", "output_path", metavar="FILE", type=FILE_PATH, help="Default: ./sitepilot-RUN.html.")
@run_option
def write_report(output_path: Path | None, run_path: Path | None) -> None:
    """Write an HTML report of the run, or its attempts as CSV.

    The HTML report is self-contained. A FILE that ends in .csv selects CSV.
    """
    run = open_run(run_path)
    output_path = output_path or Path(f"sitepilot-{run.get_info().id}.html")
    write_report_file(run, output_path)
    print_line(f"Wrote {output_path}")


@click.command(
    "import",
    epilog=format_examples("import flow.dag -o flow.toml", "import sites.xml tc.data swift.properties -o sites.toml"),
)
@click.argument("input_paths", metavar="FILE...", nargs=-1, required=True, type=FILE_PATH)
@click.option("-o", "--output", "output_path", metavar="FILE", type=FILE_PATH, help="A new file. Default: stdout.")
def convert_files(input_paths: tuple[Path, ...], output_path: Path | None) -> None:
    """Convert a DAGMan workflow, or Swift's configuration, to TOML.

    It reads one FILE.dag with its submit files, or sites.xml, tc.data and swift.properties. A setting with no
    equivalent is kept as a comment. If it would change the results, the TOML file does not load until it is resolved.
    """
    conversion = import_files(input_paths, output_path)
    if output_path is None:
        print_line(conversion.toml_text.removesuffix("\n"))
    else:
        print_line(f"Wrote {', '.join([str(output_path), *conversion.table_files])}")
    if conversion.unresolved:
        print_error(
            "\n  ".join(["These lines could not be converted. Resolve them in the result:", *conversion.unresolved])
        )


@click.command("schema", epilog=format_examples("schema > sitepilot.schema.json"))
def print_schema() -> None:
    """Print the JSON Schema of the TOML files, for editors.

    Editors that use Taplo or Tombi find it by a first line such as `#:schema ./sitepilot.schema.json`.
    """
    print_json(get_json_schema())


@click.command(
    "completion",
    epilog=format_examples(
        "completion bash >> ~/.bashrc",
        "completion zsh >> ~/.zshrc",
        "completion fish > ~/.config/fish/completions/sitepilot.fish",
    ),
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def print_completion_script(context: click.Context, shell: str) -> None:
    """Print the completion script for a shell."""
    completion_class = get_completion_class(shell)
    assert completion_class
    if shell == "zsh":  # `compdef` is undefined until a startup file runs compinit, which that of macOS does not
        click.echo("(( $+functions[compdef] )) || { autoload -Uz compinit && compinit; }")
    click.echo(completion_class(context.find_root().command, {}, "sitepilot", "_SITEPILOT_COMPLETE").source())


SUBCOMMANDS = (write_report, convert_files, print_schema, print_completion_script)
