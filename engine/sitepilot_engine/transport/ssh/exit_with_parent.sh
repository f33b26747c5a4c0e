#!/bin/sh
# Usage: exit_with_parent.sh DIRECTORY COMMAND...
# Executes COMMAND with descriptor 1 as both its stdin and its stdout. At EOF on the original stdin, when the engine
# closes it or exits, removes DIRECTORY and terminates the process group.

directory=$1
shift
exec 3<&0
{
    read -r _ <&3
    rm -rf -- "$directory"
    kill 0
} >/dev/null 2>&1 &
exec "$@" <&1 3<&-
