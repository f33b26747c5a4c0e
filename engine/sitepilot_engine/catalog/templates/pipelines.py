"""Rewrites a command's pipelines so that, under pipefail, SIGPIPE in a stage before the last is not a failure.

No shell option does this, and a trap cannot change the status that `if`, `&&` or `||` tests.
"""

import re

from sitepilot_engine.catalog.templates.shell_lexer import ProgramToken, Quoting, ShellLexer, Token
from sitepilot_engine.config import limits
from sitepilot_engine.errors import ConfigError

# The inner subshell contains the stage's own `exec`, traps and signals. strict.sh strips both texts from its report.
_STAGE_PREFIX = "{ trap '[ $? != 141 ] || exit 0' EXIT; ( "
_STAGE_SUFFIX = " ); } "

_CLOSERS = {"{": "}", "if": "fi", "while": "done", "until": "done", "for": "done", "select": "done"}
_CONTINUATIONS = ("then", "elif", "else", "do")
_KEYWORD_PATTERN = re.compile(r"(?:[{}!]|\[\[|\]\]|[a-z]+)(?=[\s;&|()<>]|\Z)")
_IGNORED_TEXT_PATTERN = re.compile(r"[ \t]+|\\\n|#.*")
_SEPARATOR_PATTERN = re.compile(r"\|\||&&|;|&(?!>)")
_PIPELINE_PREFIX_PATTERN = re.compile(r"(?:!|time(?:[ \t]+-p)?)(?=[\s(])")
_FUNCTION_HEADER_PATTERN = re.compile(r"function[ \t]+[\w.:-]+(?:[ \t]*\([ \t]*\))?|[\w.:-]+[ \t]*\([ \t]*\)")
_LOOP_HEADER_PATTERN = re.compile(r"[ \t]+\w+[ \t]+(?=do\s)")
_CASE_TERMINATOR_PATTERN = re.compile(r";;&?|;&")
# The wrapper would reset the shell state that such a stage's first command reads.
_SHELL_STATE_READ_PATTERN = re.compile(r"[^;\n]*\$\{?(?:\?|_\b|PIPESTATUS)|(?:jobs|trap)\b")


def wrap_pipeline_stages(command: str) -> str:
    """Return `command` with exit 141 mapped to 0 in non-final stages, or unchanged if its syntax is unsupported."""
    if "|" not in command:
        return command
    try:
        return _join_tokens(_PipelineScanner(command, None, 0).tokenize("bare"))
    except ConfigError:
        return command


def _join_tokens(tokens: list[Token]) -> str:
    return "".join(token.name if isinstance(token, ProgramToken) else str(token) for token in tokens)


class _PipelineScanner(ShellLexer):
    """Adds the nesting of compound commands, which determines where a stage starts."""

    def tokenize_nested(self, text: str, quoting: Quoting) -> list[Token]:
        return _PipelineScanner(text, None, self.depth).tokenize(quoting)

    def scan_commands(self, closer: str) -> None:
        """Scan a command list through `closer`, which is `)`, a reserved word, or empty for the end of the text."""
        self.depth += 1
        if self.depth > limits.MAX_NESTING_DEPTH:
            raise ConfigError(f"compound commands nest more than {limits.MAX_NESTING_DEPTH} deep")
        stage_index: int | None = None  # in `tokens`; None between commands
        follows_pipe = follows_compound = False
        while self.has_more_input(closer):
            if self._copy_match(_IGNORED_TEXT_PATTERN):
                continue
            keyword = self._peek_keyword() if stage_index is None or follows_compound else ""
            follows_compound = False
            if closer and closer == (")" if self.is_at(")") else keyword):
                self.copy_characters(len(closer))
                break
            if closer == "esac" and self._copy_match(_CASE_TERMINATOR_PATTERN):
                self._scan_case_patterns()
                stage_index = None
            elif self._copy_newline() or self._copy_match(_SEPARATOR_PATTERN):
                stage_index = None
            elif keyword in _CONTINUATIONS:
                self.copy_characters(len(keyword))
                stage_index = None
            elif self.is_at("|"):
                self._wrap_stage(stage_index)
                self.copy_characters(2 if self.is_at("|&") else 1)
                stage_index, follows_pipe = None, True
            elif stage_index is not None:
                self._scan_argument()
            elif follows_pipe or not (
                self._copy_match(_PIPELINE_PREFIX_PATTERN) or self._copy_match(_FUNCTION_HEADER_PATTERN)
            ):
                stage_index, follows_pipe = len(self.tokens), False
                self.tokens.append("")
                follows_compound = self._scan_compound(keyword)
        self.depth -= 1

    def _wrap_stage(self, stage_index: int | None) -> None:
        if stage_index is None:
            raise ConfigError("a pipeline has an empty stage")
        if not _SHELL_STATE_READ_PATTERN.match(_join_tokens(self.tokens[stage_index:]).replace(_STAGE_PREFIX, "")):
            self.tokens[stage_index] = _STAGE_PREFIX
            self.tokens.append(_STAGE_SUFFIX)

    def _scan_compound(self, keyword: str) -> bool:
        """Scan the compound command at the cursor. Return False if the command is a simple one."""
        if self.is_at("(("):
            self.scan_enclosed("arithmetic", "((", ")")
        elif self.is_at("("):
            self.copy_characters()
            self.scan_commands(")")
        elif keyword in _CLOSERS:
            self.copy_characters(len(keyword))
            if keyword in ("for", "select"):
                self._copy_match(_LOOP_HEADER_PATTERN)
            self.scan_commands(_CLOSERS[keyword])
        elif keyword == "[[":
            self._scan_through_word("]]")
        elif keyword == "case":
            self._scan_through_word("in")
            self._scan_case_patterns()
            self.scan_commands("esac")
        elif keyword in ("coproc", "esac", *_CLOSERS.values()):
            raise ConfigError(f"unexpected reserved word {keyword}")
        else:
            return False
        return True

    def _scan_argument(self) -> None:
        if self.is_at("<(", ">("):
            self.scan_substitution()
        elif self.is_at("&>"):
            self.copy_characters(2)
        elif self.is_at("<", ">"):
            self.scan_redirection()
        elif self.is_at("("):  # an array or an extended glob
            self.scan_enclosed("expansion", "(", ")")
        elif not self.scan_word(is_program=False):
            raise ConfigError(f"unexpected {self.text[self.offset]!r} at offset {self.offset}")

    def _scan_through_word(self, final_word: str) -> None:
        while self.has_more_input(final_word) and (word := self.scan_word(is_program=False)) != final_word:
            if not word:
                self.copy_characters()

    def _scan_case_patterns(self) -> None:
        """Scan through the `)` that ends the patterns, or up to `esac`."""
        while self._copy_match(_IGNORED_TEXT_PATTERN) or self._copy_newline():
            pass
        if self._peek_keyword() == "esac":
            return
        self.copy_characters(self.is_at("("))
        while self.has_more_input(")") and not self.is_at(")"):
            self.copy_characters() if self.is_at("|", " ", "\t") else self._scan_argument()
        self.copy_characters()

    def _peek_keyword(self) -> str:
        match = _KEYWORD_PATTERN.match(self.text, self.offset)
        return match[0] if match else ""

    def _copy_match(self, pattern: re.Pattern[str]) -> bool:
        if match := pattern.match(self.text, self.offset):
            self.copy_characters(len(match[0]))
        return bool(match)

    def _copy_newline(self) -> bool:
        if is_newline := self.is_at("\n"):
            self.copy_characters()
            self.scan_heredoc_bodies()
        return is_newline
