"""A real Slurm cluster with slurmdbd and MariaDB, which enforces associations and QOS limits."""

import getpass
import shutil

from tests.support.servers import require_or_skip
from tests.support.servers.batch_server import find_free_ports
from tests.support.servers.slurm import SEARCH_PATH, SlurmServer
from tests.support.waiting import wait_until

DATABASE_OPTIONS = "--no-defaults --innodb-log-file-size=8M --innodb-flush-method=nosync --skip-innodb-doublewrite"

SLURMDBD_CONFIG_TEMPLATE = """\
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort={port}
CommunicationParameters=NoInAddrAny
SlurmUser={user}
AuthInfo=socket={state_directory}/munge.socket
PidFile={state_directory}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={database_port}
StorageUser=slurm
"""
ACCOUNTING_SETTINGS_TEMPLATE = """
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={port}
AccountingStoragePass={state_directory}/munge.socket
AccountingStorageEnforce=associations,limits,qos
"""
# The default QOS is "normal". Slurm refuses a job that exceeds "denying", and leaves one that exceeds "pending" queued.
ACCOUNTING_COMMANDS = """\
add cluster ci
modify qos normal set MaxWall=30 MaxTRESPerUser=cpu=12 MaxSubmitJobsPerUser=20 Flags=DenyOnLimit
add qos denying MaxWall=2 MaxTRESPerUser=cpu=2 Flags=DenyOnLimit
add qos pending MaxWall=2 MaxTRESPerUser=cpu=2
add account lab
add user {user} account=lab
modify user {user} set qos=normal,denying,pending
"""


class SlurmAccountingServer(SlurmServer):
    def __init__(self, log_directory):
        super().__init__(log_directory)
        programs = ("slurmdbd", "mariadbd")
        require_or_skip(all(shutil.which(name, path=SEARCH_PATH) for name in programs), "slurmdbd and MariaDB")

    def start(self, **options):
        if "slurmdbd" not in self.daemons:
            self._start_accounting()
        super().start(**options)

    def _start_accounting(self):
        state_directory, user = self.state_directory, getpass.getuser()
        port, database_port = find_free_ports(2)
        values = {"state_directory": state_directory, "user": user, "port": port, "database_port": database_port}
        self._run_checked(
            f"mariadb-install-db {DATABASE_OPTIONS} --user={user} --datadir={state_directory}/database --skip-test-db"
        )
        self._spawn_daemon(
            "mariadbd",
            "mariadbd",
            *DATABASE_OPTIONS.split(),
            "--skip-grant-tables",
            f"--user={user}",
            f"--datadir={state_directory}/database",
            f"--socket={state_directory}/database.socket",
            "--bind-address=127.0.0.1",
            f"--port={database_port}",
        )
        wait_until(lambda: self._has_logged("mariadbd", "ready for connections"), 60)
        (state_directory / "slurmdbd.conf").touch(0o600)
        (state_directory / "slurmdbd.conf").write_text(SLURMDBD_CONFIG_TEMPLATE.format(**values))
        with (state_directory / "slurm.conf").open("a") as file:
            file.write(ACCOUNTING_SETTINGS_TEMPLATE.format(**values))
        self._spawn_daemon("slurmdbd", "slurmdbd", "-D")
        wait_until(lambda: self._has_logged("slurmdbd", " started"), 60)
        for command in ACCOUNTING_COMMANDS.format(user=user).splitlines():
            self._run_checked(f"sacctmgr --immediate {command}")

    def _has_logged(self, daemon_name, text):
        return text in (self.log_directory / f"{daemon_name}.log").read_text()
