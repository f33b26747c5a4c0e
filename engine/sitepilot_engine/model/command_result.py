"""The exit code and output of a shell command."""

from msgspec import Struct


class CommandResult(Struct, frozen=True):
    exit_code: int
    stdout: bytes = b""
    stderr: bytes = b""

    @property
    def text(self) -> str:
        return self.stdout.decode(errors="replace")

    @property
    def error_output(self) -> str:
        """The end of stderr, or of stdout if stderr is empty, on one line."""
        return " ".join((self.stderr or self.stdout).rstrip()[-8000:].decode(errors="replace").split())[-500:]
