"""A real Grid Engine cell. Its daemons bind every address, so they run in a network namespace with only loopback."""

import os
import re
import shlex
import socket
from pathlib import Path

from tests.support.servers import require_or_skip
from tests.support.servers.batch_server import BatchServer
from tests.support.waiting import wait_until

INSTALL_DIRECTORY = Path(os.environ.get("SITEPILOT_GRIDENGINE", "/var/tmp/sitepilot-gridengine"))
PROGRAM_DIRECTORY = INSTALL_DIRECTORY / "usr/lib/gridengine"
SHARE_DIRECTORY = INSTALL_DIRECTORY / "usr/share/gridengine"
CLIENT_PROGRAMS = ("qsub", "qstat", "qdel", "qacct", "qconf", "qhost", "qselect", "qhold", "qrls", "qmod")
ENVIRONMENT_TEMPLATE = """\
pe_name {name}
slots 999
user_lists NONE
xuser_lists NONE
start_proc_args NONE
stop_proc_args NONE
allocation_rule {allocation_rule}
control_slaves FALSE
job_is_first_task TRUE
urgency_slots min
accounting_summary FALSE
qsort_args NONE
"""


def _override_settings(text, **settings):
    """Return the Grid Engine configuration `text` with the values of `settings`."""
    text = text.replace("\\\n", "")
    for name, value in settings.items():
        text = re.sub(rf"^{name}\s.*", f"{name} {value}", text, flags=re.MULTILINE)
    return text


class GridEngineServer(BatchServer):
    """One node with 16 slots in the queue `all.q`, the parallel environments `smp` and `mpi`, and consumable h_vmem."""

    scheduler = "gridengine"

    def __init__(self, log_directory):
        super().__init__(log_directory)
        require_or_skip((INSTALL_DIRECTORY / "ready").exists(), "Grid Engine: run .ci/install-gridengine")
        require_or_skip(os.getuid() == 0, "root, to create namespaces")
        self.node = socket.gethostname()

    def _start_daemons(self):
        root = self.state_directory
        self.env = {
            "PATH": f"{root}/clients:/usr/local/bin:/usr/bin:/bin:/usr/sbin",
            "SGE_ROOT": str(root),
            "SGE_CELL": "default",
            "SGE_QMASTER_PORT": "6444",
            "SGE_EXECD_PORT": "6445",
        }
        for name in ("default/common", "spooldb", "qmaster/job_scripts", "execd", "bin", "utilbin", "clients"):
            (root / name).mkdir(parents=True)
        for name in ("bin", "utilbin"):
            (root / name / "lx-amd64").symlink_to(PROGRAM_DIRECTORY)
        self._create_namespaces()
        self._create_cell()
        self.start()
        self._run_checked(f"qconf -as {self.node}")
        self._load_object("-Msconf", self._run_checked("qconf -ssconf"), schedule_interval="0:0:1")
        for name, allocation_rule in {"smp": "$pe_slots", "mpi": "$fill_up"}.items():
            self._load_object("-Ap", ENVIRONMENT_TEMPLATE.format(name=name, allocation_rule=allocation_rule))
        self._load_object("-Mc", self._run_checked("qconf -sc"), h_vmem="h_vmem MEMORY <= YES YES 0 0")
        queue_settings = {"hostlist": self.node, "slots": 16, "load_thresholds": "NONE", "pe_list": "smp mpi"}
        self._load_object("-Aq", self._run_checked("qconf -sq"), qname="all.q", h_rt="48:00:00", **queue_settings)
        self.start_node()

    def _create_namespaces(self):
        root = self.state_directory
        # qmaster rejects every client unless the first name of its address is the host name.
        (root / "hosts").write_text(f"127.0.0.1 {self.node} localhost\n")
        # It loads its spooling library only from /usr/lib/gridengine.
        setup_commands = (
            "ip link set lo up",
            f"mount --bind {root}/hosts /etc/hosts",
            f"mount -t overlay -o lowerdir={INSTALL_DIRECTORY}/usr/lib:/usr/lib overlay /usr/lib",
            f": >{root}/ready",
            "exec sleep infinity",
        )
        self._spawn_daemon("namespaces", "unshare", "--net", "--mount", "sh", "-c", " && ".join(setup_commands))
        wait_until((root / "ready").exists)
        self._launcher = ["nsenter", "--target", str(self.daemons["namespaces"].pid), "--net", "--mount"]
        for name in (*CLIENT_PROGRAMS, "spoolinit", "spooldefaults.bin", "sge_qmaster", "sge_execd"):
            wrapper = f'#!/bin/sh\nexec {shlex.join(self._launcher)} --wdns="$PWD" {PROGRAM_DIRECTORY / name} "$@"\n'
            (root / "clients" / name).write_text(wrapper)
            (root / "clients" / name).chmod(0o755)

    def _create_cell(self):
        root = self.state_directory

        def write_config(path, default_name, **settings):
            default_text = (SHARE_DIRECTORY / default_name).read_text().replace("/var/spool/gridengine", str(root))
            (root / path).write_text(_override_settings(default_text, **settings))

        (root / "default/common/act_qmaster").write_text(f"{self.node}\n")
        write_config("default/common/bootstrap", "default-bootstrap", admin_user="none", binary_path=root / "bin")
        write_config(
            "configuration",
            "default-configuration",
            min_uid=0,
            min_gid=0,
            mailer="/bin/true",
            login_shells="none",
            load_report_time="00:00:01",
            max_unheard="00:00:20",
            reporting_params="accounting=true reporting=false flush_time=00:00:01 accounting_flush_time=00:00:00",
        )
        self._run_checked(f"""set -e; export LD_LIBRARY_PATH={PROGRAM_DIRECTORY}
            spoolinit berkeleydb libspoolb {root}/spooldb init
            spooldefaults.bin configuration configuration
            spooldefaults.bin complexes {SHARE_DIRECTORY}/util/resources/centry
            spooldefaults.bin usersets {SHARE_DIRECTORY}/util/resources/usersets
            spooldefaults.bin managers root""")

    def _load_object(self, qconf_option, text, **settings):
        (self.state_directory / "object").write_text(_override_settings(text, **settings))
        self._run_checked(f"qconf {qconf_option} object")

    def start(self):
        self._spawn_daemon("qmaster", "env", "SGE_ND=1", "sge_qmaster")  # SGE_ND keeps it in the foreground
        wait_until(lambda: self.run_shell("qconf -sh").exit_code == 0)

    def stop(self):
        """Kill qmaster, whose state is in its database. Running jobs continue."""
        self.daemons["qmaster"].kill()
        self.daemons["qmaster"].wait()

    def start_node(self):
        self._spawn_daemon("execd", "env", "SGE_ND=1", "sge_execd")
        wait_until(lambda: re.search(r"lx-\w+ *$", self.run_shell("qstat -f").text, re.MULTILINE))

    def stop_node(self):
        """Kill execd. Its jobs keep running."""
        self.daemons["execd"].kill()
        self.daemons["execd"].wait()

    def hold_job(self, scheduler_id):
        self._run_checked(f"qhold {scheduler_id}")

    def release_job(self, scheduler_id):
        self._run_checked(f"qrls {scheduler_id}")

    def requeue_job(self, scheduler_id):
        self._run_checked(f"qmod -rj {scheduler_id}")

    def remove_job(self, scheduler_id):
        self._run_checked(f"qdel {scheduler_id}")

    def list_jobs(self):
        entries = self._run_checked("qstat -xml -g d").split("<JB_job_number>")[1:]
        return [".".join(re.findall(r"(?:^|<tasks>)(\d+)", entry)) for entry in entries]

    def count_submissions(self):
        """Return the number of accepted submissions. Rejected ones also take a job number."""
        accounting_path = self.state_directory / "default/common/accounting"
        records = accounting_path.read_text().splitlines() if accounting_path.exists() else []
        job_numbers = {record.split(":")[5] for record in records if not record.startswith("#")}
        return len(job_numbers | {scheduler_id.partition(".")[0] for scheduler_id in self.list_jobs()})
