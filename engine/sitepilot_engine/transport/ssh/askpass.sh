#!/bin/sh
# The SSH_ASKPASS program: sends the prompt $1 to the socket $SITEPILOT_ASKPASS and prints the response.

[ "${SSH_ASKPASS_PROMPT-}" = none ] && exit 0 # a notification that needs no response, such as "touch your key"

exec "$SITEPILOT_PYTHON" -I -S -c '
import os, socket, sys
with socket.socket(socket.AF_UNIX) as engine:
    engine.connect(os.environ["SITEPILOT_ASKPASS"])
    engine.sendall(os.fsencode(sys.argv[1]))
    engine.shutdown(socket.SHUT_WR)
    response = engine.makefile("rb").read()
sys.stdout.buffer.write(response)
sys.exit(not response)
' "${1-}"
