"""User authentication with as few failed attempts as possible, because sites lock accounts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import paramiko

from sitepilot_engine import formatting
from sitepilot_engine.model.login_prompts import LoginPrompt, PromptCallback
from sitepilot_engine.transport.interface import ConnectionFailure, LoginRequiredError
from sitepilot_engine.transport.ssh.config import SshConfig
from sitepilot_engine.transport.ssh.errors import build_unanswered_prompt_error
from sitepilot_engine.transport.ssh.paramiko_client.channel import CONNECTION_ERRORS
from sitepilot_engine.transport.ssh.paramiko_client.key_loader import AGENT_TIMEOUT_SECONDS, KeyLoader
from sitepilot_engine.transport.ssh.paramiko_client.public_key import SigningError, authenticate_with_key

_OPTION_BY_METHOD = {
    "publickey": "pubkeyauthentication",
    "keyboard-interactive": "kbdinteractiveauthentication",
    "password": "passwordauthentication",
}
_INTERACTIVE_TIMEOUT_SECONDS = 600  # allows for approval on a second device; the server usually times out first


class Authenticator:
    """Tries each key once, and stops at the first rejected password or one-time code."""

    def __init__(
        self, connection: paramiko.Transport, config: SshConfig, key_loader: KeyLoader, prompt_user: PromptCallback
    ) -> None:
        self._connection = connection
        self._config = config
        self._key_loader = key_loader
        self._prompt_user = prompt_user
        self._allowed_methods: Sequence[str] = ()  # the methods that the server accepts next
        self._has_user_input = False
        self._failure_count = 0

    def authenticate(self) -> None:
        config, connection = self._config, self._connection
        preferred_methods = (
            config["preferredauthentications"].split(",") if config["preferredauthentications"] else _OPTION_BY_METHOD
        )
        methods = [
            method
            for method in preferred_methods
            if method in _OPTION_BY_METHOD and config.is_enabled(_OPTION_BY_METHOD[method])
        ]
        connection.auth_timeout = config.connect_timeout_seconds
        # Method "none" queries the allowed methods and is not a failed attempt.
        self._send_request(lambda: connection.auth_none(config.user))
        self._failure_count = 0
        with closing(self._key_loader.iter_keys(config, self._prompt_user)) as keys:
            while not connection.is_authenticated():
                method = next((method for method in methods if method in self._allowed_methods), None)
                if method is None:
                    raise self._build_login_error()
                if not (self._try_next_key(keys) if method == "publickey" else self._try_interactive_method(method)):
                    methods.remove(method)

    def _try_next_key(self, keys: Iterator[paramiko.PKey]) -> bool:
        """Authenticate with the next of `keys`. Return False if there is none."""
        if (key := next(keys, None)) is None:
            return False
        signing_timeout_seconds = AGENT_TIMEOUT_SECONDS if isinstance(key, paramiko.AgentKey) else 0
        self._connection.auth_timeout = self._config.connect_timeout_seconds + signing_timeout_seconds
        try:
            self._send_request(lambda: authenticate_with_key(self._connection, self._config.user, key))
        except SigningError:
            self._key_loader.skip_reasons.append(f"the agent did not sign with the key {key.fingerprint}")
        return True

    def _try_interactive_method(self, method: str) -> bool:
        """Return False if the server rejects `method` without a prompt. Raise if it rejects the user's input."""
        connection, user = self._connection, self._config.user
        connection.auth_timeout = _INTERACTIVE_TIMEOUT_SECONDS
        self._has_user_input = False
        if method == "password":
            password = self._prompt_for_response(f"Password for {user}@{self._config.hostname}:", is_secret=True)
            is_accepted = self._send_request(lambda: connection.auth_password(user, password, fallback=False))
        else:
            is_accepted = self._send_request(lambda: connection.auth_interactive(user, self._prompt_for_responses))
        if self._has_user_input and not is_accepted:
            raise LoginRequiredError(f"{self._config.host} refused the password or code of {user}")
        return is_accepted

    def _prompt_for_responses(self, title: str, instructions: str, prompts: Sequence[tuple[str, bool]]) -> list[str]:
        return [
            self._prompt_for_response("\n".join(filter(None, (title, instructions, prompt))), is_secret=not is_echoed)
            for prompt, is_echoed in prompts
        ]

    def _prompt_for_response(self, text: str, *, is_secret: bool) -> str:
        response = self._prompt_user(LoginPrompt(formatting.sanitize_text(text).strip(), is_secret))
        if response is None:
            raise build_unanswered_prompt_error(self._config.host, text)
        self._has_user_input = True
        return response

    def _send_request(self, request: Callable[[], list[str]]) -> bool:
        """Return whether the server accepted `request`, as the complete authentication or as one step of it."""
        try:
            self._allowed_methods = request()
            return True
        except paramiko.BadAuthenticationType as error:
            self._allowed_methods = error.allowed_types
        except SigningError:
            raise
        except CONNECTION_ERRORS as error:
            # paramiko raises the same exception for a rejection, a timeout and a lost connection.
            if not self._connection.is_active() or "timeout" in str(error):
                if self._has_user_input or self._failure_count:
                    raise self._build_login_error("closed the connection on") from error
                raise ConnectionFailure(f"the login to {self._config.host} was interrupted: {error}") from error
        self._failure_count += 1
        return False

    def _build_login_error(self, failure_phrase: str = "refused") -> LoginRequiredError:
        details = [f"allowed methods: {', '.join(self._allowed_methods)}", *self._key_loader.skip_reasons]
        if any(method.startswith("gssapi") for method in self._allowed_methods):
            details.append('for Kerberos, set transport = "openssh"')
        if self._failure_count > 2:
            details.append("if you have many keys, select one with IdentityFile and IdentitiesOnly")
        return LoginRequiredError(
            formatting.sanitize_text(f"{self._config.host} {failure_phrase} {self._config.user}: {'; '.join(details)}")
        )
