"""Lexes a shell command far enough to find the quoting context of each placeholder and the words that name programs."""

import re
from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from sitepilot_engine.catalog.placeholder_syntax import BRACES_PATTERN
from sitepilot_engine.catalog.templates.placeholders import Placeholder, parse_braces
from sitepilot_engine.config import limits
from sitepilot_engine.errors import ConfigError

type Quoting = Literal["bare", "single", "double", "heredoc", "arithmetic", "expansion"]


class PlaceholderToken(Struct, frozen=True):
    placeholder: Placeholder
    quoting: Quoting
    needs_variable: bool = False  # an inlined value would merge with adjacent text: `$name{x}`, `{n}>file`
    is_program: bool = False


class ProgramToken(Struct, frozen=True):
    name: str


type Token = str | PlaceholderToken | ProgramToken

_METACHARACTERS = " \t\n;&|()<>"
_PROGRAM_PATTERN = re.compile(r"[\w.+:@%-]++(?=[ \t\n;&|)<>]|\Z)(?! *\()")
_LITERAL_PATTERN = re.compile(r"[\w./,:=@%+-]+")  # characters that have no meaning inside a word
_COMMENT_PATTERN = re.compile(r"#.*")
_BACKTICKS_PATTERN = re.compile(r"`((?:\\.|[^`\\])*)`", re.DOTALL)
# Backticks strip these escapes and those that substitution adds, and bash misparses quotes after a `$(` inside them.
_UNSAFE_IN_BACKTICKS_PATTERN = re.compile(r"""\\[\\`$"{]|<<-?\s*\w*['"\\]|'.*\$\(""", re.DOTALL)
_FUNCTION_PATTERN = re.compile(r"function[ \t]+[\w.:-]+(?=\s)")
_REDIRECTION_PATTERN = re.compile(r"\d*[<>]")
_ASSIGNMENT_PATTERN = re.compile(r"\w+\+?=|\d+[<>]")
_COMMAND_WRAPPERS = {"time", "exec", "env", "nohup", "nice"}
_WORDS_BEFORE_PROGRAM = {"if", "then", "elif", "else", "while", "until", "do", "!", "{", *_COMMAND_WRAPPERS}
_HEREDOC_PATTERN = re.compile(r"""(<<-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|()<>'"\\])+)""")
_EXTENSIBLE_SUFFIX_PATTERN = re.compile(r"(?:\$\w+|~)\Z")


def tokenize_command(command: str, parameter_names: Collection[str] | None) -> list[Token]:
    """Split `command` into tokens. If `parameter_names` is None, no braces are placeholders."""
    return ShellLexer(command, parameter_names, 0).tokenize("bare")


class ShellLexer:
    def __init__(self, text: str, parameter_names: Collection[str] | None, depth: int) -> None:
        self.text, self.parameter_names, self.depth = text, parameter_names, depth
        self.offset = 0
        self.tokens: list[Token] = []
        self._pending_heredocs: list[
            tuple[int, str, str]
        ] = []  # token index, operator, delimiter; bodies start on the next line
        self._restricted_context: Quoting | None = None  # set inside $((…)) or ${…}, where quotes do not protect

    def tokenize(self, quoting: Quoting) -> list[Token]:
        if quoting == "bare":
            self.scan_commands("")
        else:
            self._scan_quoted(quoting, "")
        return self.tokens

    def is_at(self, *prefixes: str) -> bool:
        return self.text.startswith(prefixes, self.offset)

    def copy_characters(self, count: int = 1) -> None:
        self.tokens.append(self.text[self.offset : self.offset + count])
        self.offset += count

    def has_more_input(self, closer: str) -> bool:
        if self.offset >= len(self.text) and closer:
            raise ConfigError(f"a closing {closer} is missing. Add it, or put a backslash before the opening one.")
        return self.offset < len(self.text)

    def scan_commands(self, closer: str) -> None:
        """Scan a command list through `closer`, or to the end of the text if `closer` is empty."""
        is_program, is_redirection_target, parenthesis_depth = True, False, 0
        case_states: list[str] = []  # the position in each open `case`: "subject", "pattern" or "body"
        while self.has_more_input(closer):
            character, is_in_pattern = self.text[self.offset], case_states[-1:] == ["pattern"]
            if character in " \t" or self.is_at("\\\n"):
                self.copy_characters(1 if character in " \t" else 2)
            elif comment := _COMMENT_PATTERN.match(self.text, self.offset):
                self.copy_characters(len(comment[0]))
            elif self.is_at("((") and not is_in_pattern and self.text.find("))", self.offset) > 0:
                self.scan_enclosed("arithmetic", "((", ")")
            elif character in "<>":
                is_redirection_target = self.scan_redirection()
            elif character in _METACHARACTERS:
                if is_in_pattern:
                    case_states[-1] = "body" if character == ")" else "pattern"
                elif character == ")" and closer and not parenthesis_depth:
                    return self.copy_characters()
                elif case_states and self.is_at(";;", ";&"):
                    case_states[-1] = "pattern"
                else:
                    parenthesis_depth += (character == "(") - (character == ")")
                is_program, is_redirection_target = (
                    not (character == "(" and self.text[self.offset - 1 : self.offset] == "="),
                    False,
                )
                self.copy_characters()
                if character == "\n":
                    self.scan_heredoc_bodies()
            elif is_program and not is_in_pattern and (function := _FUNCTION_PATTERN.match(self.text, self.offset)):
                self.copy_characters(len(function[0]))
            elif is_redirection_target or _ASSIGNMENT_PATTERN.match(self.text, self.offset):
                self.scan_word(is_program=False)
                is_redirection_target = False
            else:
                word = self.scan_word(is_program and not is_in_pattern)
                if word == "case" and is_program and not is_in_pattern:
                    case_states.append("subject")
                elif word == "in" and case_states[-1:] == ["subject"]:
                    case_states[-1] = "pattern"
                elif word == "esac" and case_states and (is_program or is_in_pattern):
                    case_states.pop()
                is_program = is_program and word in _WORDS_BEFORE_PROGRAM
        return None

    def scan_redirection(self) -> bool:
        """Scan a redirection operator, and return whether the next word is its target."""
        if not self.is_at("<<<") and (heredoc := _HEREDOC_PATTERN.match(self.text, self.offset)):
            self._pending_heredocs.append((len(self.tokens), heredoc[1], heredoc[2]))
            self.copy_characters(len(heredoc[0]))
            return False
        self.copy_characters(3 if self.is_at("<<<") else 2 if self.is_at(">&", "<&", ">|") else 1)
        return True

    def scan_word(self, is_program: bool) -> str:
        start = self.offset
        if is_program and (program_match := _PROGRAM_PATTERN.match(self.text, start)):
            self.tokens.append(ProgramToken(program_match[0]))
            self.offset = program_match.end()
        while self.offset < len(self.text) and self.text[self.offset] not in _METACHARACTERS:
            if literal := _LITERAL_PATTERN.match(self.text, self.offset):
                self.copy_characters(len(literal[0]))
            else:
                self._scan_word_part("bare", is_program and self.offset == start)
        return self.text[start : self.offset]

    def _scan_word_part(self, quoting: Quoting, is_program: bool = False) -> None:
        """Scan one character, placeholder, quoted string or substitution."""
        self.depth += 1
        if self.depth > limits.MAX_NESTING_DEPTH:
            raise ConfigError(f"the command nests more than {limits.MAX_NESTING_DEPTH} levels. Move it to a script.")
        is_bare = quoting == "bare"
        if self.is_at("{"):
            self._scan_braces(quoting, is_program)
        elif quoting == "single":
            self.copy_characters()
        elif self.is_at("\\{") and not is_bare and isinstance(self._peek_braces(self.offset + 1), Placeholder):
            self.tokens.append("\\")  # stops the user's backslash from escaping the substituted text
            self.copy_characters()
        elif self.is_at("\\", "$$"):
            self.copy_characters(2)
        elif self.is_at("`"):
            self._scan_backticks()
        elif self.is_at("$(("):
            self.scan_enclosed("arithmetic", "$((", ")")
        elif self.is_at("$["):
            self.scan_enclosed("arithmetic", "$[", "]")
        elif self.is_at("${"):
            self.scan_enclosed("expansion", "${", "}", "bare" if is_bare else "double")
        elif self.is_at("$("):
            self.scan_substitution()
        elif is_bare and self.is_at("$'"):
            self._scan_dollar_quoted()
        elif is_bare and self.is_at("'", '"'):
            quote = self.text[self.offset]
            self.copy_characters()
            self._scan_quoted("single" if quote == "'" else "double", quote)
        else:
            self.copy_characters()
        self.depth -= 1

    def scan_substitution(self) -> None:
        outer_heredocs, self._pending_heredocs = self._pending_heredocs, []  # their bodies start after the outer line
        self.copy_characters(2)
        self.scan_commands(")")
        self._pending_heredocs = outer_heredocs + self._pending_heredocs

    def _scan_quoted(self, quoting: Quoting, closer: str) -> None:
        while self.has_more_input(closer):
            if closer and self.is_at(closer):
                return self.copy_characters()
            self._scan_word_part(quoting)
        return None

    def _scan_dollar_quoted(self) -> None:
        outer_context, self._restricted_context = self._restricted_context, self._restricted_context or "expansion"
        self.copy_characters(2)
        while self.has_more_input("'") and not self.is_at("'"):
            self.copy_characters(2) if self.is_at("\\") else self._scan_word_part("single")
        self.copy_characters()
        self._restricted_context = outer_context

    def scan_enclosed(self, context: Quoting, opener: str, closer: str, quoting: Quoting = "bare") -> None:
        outer_context, self._restricted_context = (
            self._restricted_context,
            "arithmetic" if self._restricted_context == "arithmetic" else context,
        )
        self.copy_characters(len(opener))
        depth = opener.count(opener[-1])
        while depth and self.has_more_input(closer):
            depth += (self.is_at(opener[-1]) and closer != "}") - self.is_at(closer)
            self._scan_word_part(quoting)
        self._restricted_context = outer_context

    def _peek_braces(self, offset: int) -> Placeholder | str | None:
        match = BRACES_PATTERN.match(self.text, offset)
        return parse_braces(match, self.parameter_names) if match and self.parameter_names is not None else None

    def _scan_braces(self, quoting: Quoting, is_program: bool) -> None:
        parsed, match = self._peek_braces(self.offset), BRACES_PATTERN.match(self.text, self.offset)
        if parsed is None or match is None:
            return self.copy_characters()
        preceding_text, next_character = (
            self.text[max(0, self.offset - 100) : self.offset],
            self.text[match.end() : match.end() + 1],
        )
        self.offset = match.end()
        if isinstance(parsed, str):
            return self.tokens.append(parsed)
        extends_previous_word = quoting != "single" and bool(_EXTENSIBLE_SUFFIX_PATTERN.search(preceding_text))
        needs_variable = (
            extends_previous_word
            or quoting == "heredoc"
            or (quoting == "bare" and bool(_REDIRECTION_PATTERN.match(self.text, self.offset)))
        )
        return self.tokens.append(
            PlaceholderToken(
                parsed,
                self._restricted_context or quoting,
                needs_variable,
                is_program and next_character in _METACHARACTERS,
            )
        )

    def tokenize_nested(self, text: str, quoting: Quoting) -> list[Token]:
        lexer = ShellLexer(text, self.parameter_names, self.depth)
        lexer._restricted_context = self._restricted_context
        return lexer.tokenize(quoting)

    def _has_placeholder(self, text: str) -> bool:
        return self.parameter_names is not None and any(
            parse_braces(match, self.parameter_names) for match in BRACES_PATTERN.finditer(text)
        )

    def _scan_backticks(self) -> None:
        match = _BACKTICKS_PATTERN.match(self.text, self.offset)
        if not match:
            raise ConfigError("a closing ` is missing. Add it, or put a backslash before the opening one.")
        if not _UNSAFE_IN_BACKTICKS_PATTERN.search(match[1]):
            self.tokens += ["`", *self.tokenize_nested(match[1], "bare"), "`"]
        elif self._has_placeholder(match[1]):
            raise ConfigError("a placeholder is not safe between these backticks. Use $(…) instead.")
        else:
            self.tokens.append(match[0])
        self.offset = match.end()

    def scan_heredoc_bodies(self) -> None:
        heredocs, self._pending_heredocs = self._pending_heredocs, []
        for token_index, operator, raw_delimiter in heredocs:
            delimiter = re.sub(r"""['"\\]""", "", raw_delimiter)
            last_line = re.compile(("^\t*" if operator == "<<-" else "^") + re.escape(delimiter) + "$\n?", re.MULTILINE)
            end_match = last_line.search(self.text, self.offset)
            body = self.text[self.offset : end_match.start() if end_match else None]
            self.offset = end_match.end() if end_match else len(self.text)
            if self._has_placeholder(raw_delimiter):
                raise ConfigError("a placeholder cannot end a here-document. Use a fixed word, such as EOF.")
            if raw_delimiter == delimiter:
                self.tokens += self.tokenize_nested(body, "heredoc")
            elif self._has_placeholder(body):
                # Only an unquoted here-document expands the value variables: unquote the delimiter, escape the body.
                if not re.fullmatch(r"\w+", delimiter):
                    raise ConfigError("a here-document with placeholders needs an alphanumeric delimiter, such as EOF.")
                self.tokens[token_index] = operator + delimiter
                self.tokens += self.tokenize_nested(re.sub(r"[\\$`]", r"\\\g<0>", body), "heredoc")
            else:
                self.tokens.append(body)
            self.tokens.append(end_match[0] if end_match else "")
