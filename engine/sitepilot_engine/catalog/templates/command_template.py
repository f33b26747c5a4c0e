"""Substitutes parameters and a site's `apps` into a command.

A value without shell metacharacters is inlined. Any other value is assigned to a shell variable before the command, so
that the shell never parses it as code, however the command nests its quotes.
"""

import re
import shlex
from collections.abc import Collection, Mapping

from sitepilot_engine.catalog.parameters.parameter_space import ParameterSpace, ValueRange
from sitepilot_engine.catalog.templates.shell_lexer import PlaceholderToken, ProgramToken, Token, tokenize_command
from sitepilot_engine.errors import ConfigError
from sitepilot_engine.model.plan import Value
from sitepilot_engine.shell_quoting import quote_site_path

CORES_PLACEHOLDER = "cores"
RANKS_PLACEHOLDER = "ranks"
_RESERVED_WORDS = "if|then|elif|else|fi|do|done|case|esac|in|while|until|for|function|select|time|coproc"
_match_inlinable_value = re.compile(rf"(?!(?:{_RESERVED_WORDS})\Z)[\w./:@%+-]+", re.ASCII).fullmatch
_VARIABLE_REFERENCE_FORMATS = {"bare": '"${%s}"', "single": "'\"${%s}\"'", "double": "${%s}", "heredoc": "${%s}"}
_RESTRICTED_CONTEXTS = {
    "arithmetic": (re.compile(r"-?[0-9]+").fullmatch, "shell arithmetic, where only integers are safe"),
    "expansion": (re.compile(r"[\w./-]+", re.ASCII).fullmatch, "${…} or $'…', where only unquoted tokens are safe"),
}


class CommandTemplate:
    def __init__(self, tokens: list[Token], apps: Mapping[str, str]) -> None:
        self._apps = {name: quote_site_path(path) for name, path in apps.items()}
        self._placeholder_tokens = [token for token in tokens if isinstance(token, PlaceholderToken)]
        self._format_string = "".join(map(self._format_token, tokens))

    def _format_token(self, token: Token) -> str:
        if isinstance(token, PlaceholderToken):
            return "%s"
        return (self._apps.get(token.name, token.name) if isinstance(token, ProgramToken) else token).replace("%", "%%")

    def render(self, parameters: Mapping[str, Value]) -> str:
        texts: list[str] = []
        variables: dict[str, str] = {}
        for placeholder_token in self._placeholder_tokens:
            text = placeholder_token.placeholder.render(parameters)
            if placeholder_token.is_program and text in self._apps:
                texts.append(self._apps[text])
            elif placeholder_token.quoting == "arithmetic" or (
                not placeholder_token.needs_variable
                and (placeholder_token.quoting in _RESTRICTED_CONTEXTS or _match_inlinable_value(text))
            ):
                texts.append(text)
            else:
                variable = variables.setdefault(text, f"_sp{len(variables) + 1}")
                texts.append(_VARIABLE_REFERENCE_FORMATS.get(placeholder_token.quoting, "${%s}") % variable)
        command = self._format_string % tuple(texts)
        if not variables:
            return command
        return " ".join([f"{name}={shlex.quote(text)}" for text, name in variables.items()]) + "; " + command


def compile_command(command: str, parameter_names: Collection[str], apps: Mapping[str, str]) -> CommandTemplate:
    return CommandTemplate(tokenize_command(command, [*parameter_names, CORES_PLACEHOLDER, RANKS_PLACEHOLDER]), apps)


def substitute_apps(line: str, apps: Mapping[str, str]) -> str:
    """Replace the program names in `line` with their paths in `apps`. A command list has no placeholders."""
    if not any(name in line for name in apps):
        return line
    try:
        return CommandTemplate(tokenize_command(line, None), apps).render({})
    except ConfigError:  # the lexer cannot parse the line; the shell reports any syntax error when it runs
        return line


def validate_cores_placeholder(parameter_names: Collection[str], cores: object) -> None:
    """Reject a use of {cores} if one of `parameter_names` makes it ambiguous. `cores` is the group's key."""
    if CORES_PLACEHOLDER in parameter_names and cores != f"{{{CORES_PLACEHOLDER}}}":
        raise ConfigError("{cores} is the group's `cores`, but a parameter has that name too. Rename it.")


def validate_command(command: str, space: ParameterSpace, cores: object, path_names: Collection[str] = ()) -> None:
    if not command.strip():
        raise ConfigError("the command is empty. Set it to the command that each task runs.")
    tokens = tokenize_command(command, [*space.names, *path_names, CORES_PLACEHOLDER, RANKS_PLACEHOLDER])
    for placeholder_token in {token for token in tokens if isinstance(token, PlaceholderToken)}:
        placeholder = placeholder_token.placeholder
        if placeholder.name == CORES_PLACEHOLDER:
            validate_cores_placeholder(space.names, cores)
        elif placeholder_token.quoting in _RESTRICTED_CONTEXTS and placeholder.name in space.names:
            match_safe_value, context_description = _RESTRICTED_CONTEXTS[placeholder_token.quoting]
            if placeholder.name not in space.names:
                raise ConfigError(f"{placeholder} is inside {context_description}. Move it outside.")
            axis = space.get_axis(placeholder.name)
            if isinstance(axis, ValueRange) and axis.has_distinct_digit_values:
                continue
            for text in placeholder.render_all(ParameterSpace((axis,))):
                if not match_safe_value(text):
                    raise ConfigError(
                        f"{placeholder} is inside {context_description}, but one value is {text[:80]!r}. "
                        "Move it outside."
                    )
