"""Forwards a PBS command line to the daemon. It imports only built-in modules, to minimize start-up time."""

import _socket
import marshal
import posix
import sys

address, command, *arguments = sys.argv[1:]


def send_request(script):
    server = _socket.socket(_socket.AF_UNIX)
    server.connect(address)
    server.sendall(marshal.dumps((command, arguments, posix.environ.get(b"HOME", b"/"), posix.getcwd(), script)))
    server.shutdown(_socket.SHUT_WR)
    return marshal.loads(b"".join(iter(lambda: server.recv(1 << 16), b"")))


# A response of None means that qsub has no script argument and must read the script from stdin.
exit_code, stdout_text, stderr_text = send_request(None) or send_request(sys.stdin.buffer.read())
sys.stdout.write(stdout_text)
sys.stderr.write(stderr_text)
sys.exit(exit_code)
