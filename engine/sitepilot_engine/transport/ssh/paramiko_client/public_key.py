"""Public key authentication as ssh does it (RFC 4252, section 7): a key signs only after the server has accepted it.

paramiko signs first, which makes an agent ask for confirmation of unrelated keys, and it drops the connection if
signing fails. This overrides private methods of its AuthHandler, so pyproject.toml caps paramiko's major version.
"""

import threading
from typing import TYPE_CHECKING, Any

import paramiko
from paramiko.common import cMSG_USERAUTH_REQUEST

from sitepilot_engine.transport.ssh.paramiko_client.channel import CONNECTION_ERRORS

if TYPE_CHECKING:
    AuthHandler = Any  # the stubs omit private methods
else:
    from paramiko.auth_handler import AuthHandler


class SigningError(paramiko.AuthenticationException):
    """The key failed to sign the request. The connection is still usable."""


class _QueryingAuthHandler(AuthHandler):  # type: ignore[misc]
    def _parse_service_accept(self, message: paramiko.Message) -> None:
        self._service_accept = paramiko.Message(message.get_remainder())
        key_type, public_key = self._get_key_type_and_bits(self.private_key)
        query = paramiko.Message()
        query.add_byte(cMSG_USERAUTH_REQUEST)
        query.add(self.username, "ssh-connection", "publickey", False, self._finalize_pubkey_algorithm(key_type))
        query.add_string(public_key)
        self.transport._send_message(query)

    def _parse_userauth_info_request(self, message: paramiko.Message) -> None:
        """Handle SSH_MSG_USERAUTH_PK_OK, which has the same message number, by sending the signed request."""
        try:
            super()._parse_service_accept(self._service_accept)
        except CONNECTION_ERRORS:
            self.transport.saved_exception = SigningError()
            self.auth_event.set()


def authenticate_with_key(connection: paramiko.Transport, user: str, key: paramiko.PKey) -> list[str]:
    """Behave as `connection.auth_publickey`, but raise SigningError if the server accepts `key` and it cannot sign."""
    if not connection.is_active():
        raise paramiko.SSHException("the connection was closed")
    response_event = threading.Event()
    connection.auth_handler = handler = _QueryingAuthHandler(connection)
    handler.auth_publickey(user, key, response_event)
    return list(handler.wait_for_response(response_event))
