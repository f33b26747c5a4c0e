"""The protocols and exceptions of all transports. Every method blocks and may be called from any thread."""

from typing import Protocol

from sitepilot_engine.model.login_prompts import PromptCallback


class ConnectionFailure(Exception):
    """The connection failed, was lost or timed out. A script that was sent may or may not have run."""


class ShellTimeoutError(ConnectionFailure):
    """A shell did not respond before its deadline. The connection may still be usable."""


class LoginRequiredError(ConnectionFailure):
    """Authentication or host key verification failed. An automatic retry could lock the account."""


class Channel(Protocol):
    """The standard streams of one `sh` that reads commands from stdin. A lost connection raises ConnectionFailure."""

    def write(self, data: memoryview, timeout_seconds: float) -> int:
        """Return the number of bytes written: 0 on timeout, or if output must be read first.

        Raise BrokenPipeError if the shell has exited.
        """

    def read(self, timeout_seconds: float) -> tuple[bytes, bytes]:
        """Return the next bytes of stdout and stderr, both empty on timeout. Raise EOFError once both are closed."""

    def end_input(self) -> None: ...

    def close(self) -> None: ...


class Transport(Protocol):
    def connect(self, prompt_user: PromptCallback) -> None:
        """Log in, unless already connected."""

    def open_channel(self) -> Channel:
        """Start another shell. This never prompts the user and never replaces a lost connection."""

    def close(self) -> None:
        """Disconnect, and make every blocked call raise ConnectionFailure. `connect` may be called again."""
