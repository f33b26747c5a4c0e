"""A real HTCondor pool on loopback."""

import fcntl
import os
import pwd
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

from tests.support.servers import require_or_skip
from tests.support.servers.batch_server import BatchServer, find_free_ports
from tests.support.waiting import wait_until

INSTALL_DIRECTORY = Path(os.environ.get("SITEPILOT_HTCONDOR", "/var/tmp/sitepilot-htcondor"))
ACCOUNT_NAME = "sitepilot-test"
CPU_COUNT = 16

CONFIG_TEMPLATE = """\
RELEASE_DIR = {root}/usr
LIBEXEC = $(RELEASE_DIR)/libexec/condor
LOCAL_DIR = {state_directory}
LOCK = {state_directory}/lock
RUN = {state_directory}/run
FS_LOCAL_DIR = {state_directory}/fs
LOCAL_CONFIG_FILE =
LOCAL_CONFIG_DIR =
USER_CONFIG_FILE =
CREATE_LOCKS_ON_LOCAL_DISK = false
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:{port}
CONDOR_DEVELOPERS_COLLECTOR = NONE
USE_SHARED_PORT = false
PROCD_ADDRESS = {state_directory}/lock/procd
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
ENABLE_IPV6 = false
UID_DOMAIN = localhost
FILESYSTEM_DOMAIN = localhost
SEC_USE_FAMILY_SESSION = false
SEC_DEFAULT_AUTHENTICATION = REQUIRED
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
ALLOW_READ = *
ALLOW_WRITE = {user}@*
ALLOW_DAEMON = {user}@* condor@*
ALLOW_NEGOTIATOR = $(ALLOW_DAEMON)
ALLOW_ADMINISTRATOR = $(ALLOW_DAEMON)
NUM_CPUS = {cpus}
MEMORY = 16000
use FEATURE : PartitionableSlot
BASE_CGROUP =
MOUNT_UNDER_SCRATCH =
RUNBENCHMARKS = false
STARTD_DETECT_GPUS =
JAVA =
DOCKER =
SINGULARITY =
ENABLE_URL_TRANSFERS = false
JOB_DEFAULT_REQUESTMEMORY = 128
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
# When the schedd and the negotiator call each other at the same moment, both wait for 20 seconds.
SCHEDD_SEND_RESCHEDULE = false
SCHEDD_INTERVAL = 2
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 2
POLLING_INTERVAL = 1
PERIODIC_EXPR_INTERVAL = 1
MAIL = /bin/true
ENABLE_KERNEL_TUNING = false
{settings}
"""

VACATE_POLICY_TEMPLATE = """\
PREEMPT = Activity == "Busy" && time() - JobStart >= {seconds}
WANT_SUSPEND = false
WANT_VACATE = true
MAXJOBRETIREMENTTIME = 0
MachineMaxVacateTime = 20
"""


def get_or_create_account():
    """Return an unprivileged account, because HTCondor rejects jobs from root."""
    with (INSTALL_DIRECTORY / "ready").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if ACCOUNT_NAME not in (entry.pw_name for entry in pwd.getpwall()):
            subprocess.run(["/usr/sbin/useradd", "-m", "-s", "/bin/bash", "-p", "*", ACCOUNT_NAME], check=True)
    return pwd.getpwnam(ACCOUNT_NAME)


class HtCondorServer(BatchServer):
    """One node with 16 CPUs that evicts each job after `eviction_seconds` seconds. `settings` extends its config."""

    scheduler = "htcondor"

    def __init__(self, log_directory, eviction_seconds=None, settings=""):
        super().__init__(log_directory)
        require_or_skip((INSTALL_DIRECTORY / "ready").exists(), "HTCondor: run .ci/install-htcondor")
        self.settings = (VACATE_POLICY_TEMPLATE.format(seconds=eviction_seconds) if eviction_seconds else "") + settings
        self.account = pwd.getpwuid(os.getuid()) if os.getuid() else get_or_create_account()
        self.user = None if os.getuid() else ACCOUNT_NAME

    def _get_process_options(self):
        account = self.account
        options = super()._get_process_options()
        options["env"] |= {"HOME": account.pw_dir, "USER": account.pw_name}
        return options | ({"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []} if self.user else {})

    def _start_daemons(self):
        state_directory = self.state_directory
        self.env = {
            "PATH": f"{INSTALL_DIRECTORY}/usr/bin:/usr/local/bin:/usr/bin:/bin",
            "CONDOR_CONFIG": str(state_directory / "config"),
        }
        (port,) = find_free_ports(1)
        (state_directory / "config").write_text(
            CONFIG_TEMPLATE.format(
                root=INSTALL_DIRECTORY,
                state_directory=state_directory,
                port=port,
                user=self.account.pw_name,
                cpus=CPU_COUNT,
                settings=self.settings,
            )
        )
        for name in ("log", "spool", "execute", "lock", "run", "fs", "work"):
            (state_directory / name).mkdir(exist_ok=True)
            shutil.chown(state_directory / name, self.account.pw_uid, self.account.pw_gid)
        self._spawn_condor_daemon("collector", "-p", str(port))
        wait_until((state_directory / "log/.collector_address").exists)
        self._spawn_condor_daemon("startd")
        self._spawn_condor_daemon("negotiator")
        self.start()
        wait_until(lambda: self.run_shell("condor_status -af Name").stdout)

    def __exit__(self, *exception_info):
        for log in self.state_directory.glob("log/*Log*"):
            shutil.copy(log, self.log_directory)
        super().__exit__(*exception_info)

    def _spawn_condor_daemon(self, name, *arguments):
        self._spawn_daemon(name, INSTALL_DIRECTORY / f"usr/sbin/condor_{name}", "-f", *arguments)

    def start(self):
        self._spawn_condor_daemon("schedd")
        wait_until(lambda: self.run_shell("condor_q").exit_code == 0)

    def stop(self):
        """Stop the schedd with a fast shutdown, which leaves jobs running for the next schedd to reconnect to."""
        self.daemons["schedd"].send_signal(signal.SIGQUIT)
        self.daemons["schedd"].wait(30)

    def hold_job(self, scheduler_id):
        self._run_checked(f"condor_hold {shlex.quote(scheduler_id)}")

    def release_job(self, scheduler_id):
        self._run_checked(f"condor_release {shlex.quote(scheduler_id)}")

    def requeue_job(self, scheduler_id):
        self._run_checked(f"condor_vacate_job {shlex.quote(scheduler_id)}")

    def remove_job(self, scheduler_id):
        self._run_checked(f"condor_rm {shlex.quote(scheduler_id)}")

    def list_jobs(self):
        return self._run_checked(
            "condor_q -constraint 'JobStatus != 4' -format %d. ClusterId -format '%d ' ProcId"
        ).split()

    def count_submissions(self):
        """Return the number of accepted submissions. An array counts as one."""
        return len(set(self._run_checked("condor_q -af ClusterId && condor_history -af ClusterId").split()))
