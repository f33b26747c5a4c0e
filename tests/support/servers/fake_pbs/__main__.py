"""The daemon. It serves one command at a time and runs a scheduling cycle between commands."""

import contextlib
import marshal
import os
import select
import signal
import socket
import sys
from pathlib import Path

from tests.support.servers.fake_pbs.cluster import FakeCluster
from tests.support.servers.fake_pbs.commands import CommandInvocation

CYCLE_INTERVAL_SECONDS = 0.05


def serve_requests(listener, cluster):
    parent_pid = os.getppid()
    while os.getppid() == parent_pid:
        if select.select([listener], [], [], CYCLE_INTERVAL_SECONDS)[0]:
            # A test may kill the client at any moment.
            with listener.accept()[0] as client, contextlib.suppress(EOFError, ConnectionError):
                request = b"".join(iter(lambda client=client: client.recv(1 << 16), b""))
                command, arguments, home_directory, cwd, script = marshal.loads(request)
                invocation = CommandInvocation(cluster, command, os.fsdecode(home_directory), cwd, script)
                client.sendall(marshal.dumps(invocation.execute_command(arguments)))
        cluster.run_cycle()


def main(address, cores_per_node, *nodes):
    spool_directory = Path(address).with_name("spool")
    spool_directory.mkdir()
    cluster = FakeCluster(spool_directory, list(nodes), int(cores_per_node))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(128)
            serve_requests(listener, cluster)
    finally:
        for job in cluster.list_active_jobs():
            cluster.delete_job(job, force=True)


main(*sys.argv[1:])
