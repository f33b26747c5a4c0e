"""A real Slurm cluster on loopback."""

import getpass
import os
import re
import shlex
import shutil

from tests.support.servers import require_or_skip
from tests.support.servers.batch_server import BatchServer, find_free_ports
from tests.support.waiting import wait_until

SEARCH_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin"

SLURM_CONFIG_TEMPLATE = """\
ClusterName=ci
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={state_directory}/munge.socket
StateSaveLocation={state_directory}/saved
SlurmdSpoolDir={state_directory}/spool-%n
SlurmctldPidFile={state_directory}/slurmctld.pid
SlurmdPidFile={state_directory}/slurmd-%n.pid
SlurmdLogFile={state_directory}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=50000,bf_interval=2
SlurmdParameters=config_overrides
ReturnToService=2
MessageTimeout=5
KillWait=5
{nodes}
PartitionName=main Nodes=ALL Default=YES MaxTime=60 State=UP
PartitionName=long Nodes=ALL MaxTime=2-0 State=UP
{settings}
"""


class SlurmServer(BatchServer):
    """16 CPUs divided among `nodes`, in the partitions `main` (1 hour) and `long`. `settings` extends slurm.conf.

    With a caching `file_system`, each node has its own mount of `workdir`.
    """

    scheduler = "slurm"

    def __init__(self, log_directory, nodes=("n1",), settings="", file_system=None):
        super().__init__(log_directory)
        require_or_skip(
            all(shutil.which(name, path=SEARCH_PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")), "Slurm"
        )
        self.nodes = nodes
        self.settings = settings
        self.file_system = file_system

    def _start_daemons(self):
        state_directory = self.state_directory
        if self.file_system:
            self.workdir = self.file_system.shared_directory
        self.env = {"PATH": SEARCH_PATH, "SLURM_CONF": str(state_directory / "slurm.conf")}
        port, *node_ports = find_free_ports(1 + len(self.nodes))
        nodes = "\n".join(
            f"NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={node_port} "
            f"CPUs={16 // len(self.nodes)} RealMemory=16000"
            for name, node_port in zip(self.nodes, node_ports, strict=True)
        )
        config = SLURM_CONFIG_TEMPLATE.format(
            state_directory=state_directory, port=port, user=getpass.getuser(), nodes=nodes, settings=self.settings
        )
        (state_directory / "slurm.conf").write_text(config)
        (state_directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # disables plugin autodetection
        (state_directory / "munge.key").touch(0o600)
        (state_directory / "munge.key").write_bytes(os.urandom(128))
        munge_options = (f"--{kind}-file={state_directory}/munge.{kind}" for kind in ("key", "pid", "seed"))
        self._spawn_daemon(
            "munged", "munged", "--foreground", f"--socket={state_directory}/munge.socket", *munge_options
        )
        wait_until((state_directory / "munge.socket").exists)
        self.start()
        for name in self.nodes:
            (state_directory / f"spool-{name}").mkdir()
            self.start_node(name)
        wait_until(lambda: set(self.run_shell("sinfo -h -o %T").text.split()) == {"idle"})

    def start(self, *, discard_state=False):
        """Start slurmctld. With `discard_state`, it loses its jobs and restarts job ids at 1."""
        if discard_state:
            shutil.rmtree(self.state_directory / "saved")
        self._spawn_daemon("slurmctld", "slurmctld", "-D")
        wait_until(lambda: "is UP" in self.run_shell("scontrol ping").text)

    def stop(self):
        """Stop slurmctld. Running jobs continue."""
        self.daemons["slurmctld"].terminate()
        self.daemons["slurmctld"].wait(30)

    def start_node(self, name):
        launcher = self.file_system.get_launcher(name) if self.file_system else []
        self._spawn_daemon(f"slurmd-{name}", *launcher, "slurmd", "-D", "-N", name)

    def kill_node_daemon(self, name):
        """Send SIGKILL to the slurmd of node `name`. Its jobs keep running."""
        self.daemons[f"slurmd-{name}"].kill()
        self.daemons[f"slurmd-{name}"].wait()

    def hold_job(self, scheduler_id):
        self._run_checked(f"scontrol uhold {shlex.quote(scheduler_id)}")

    def release_job(self, scheduler_id):
        self._run_checked(f"scontrol release {shlex.quote(scheduler_id)}")
        self.run_shell(
            f"scontrol update job={shlex.quote(scheduler_id)} StartTime=now"
        )  # skips the 2-minute requeue delay

    def requeue_job(self, scheduler_id):
        self._run_checked(f"scontrol requeue {shlex.quote(scheduler_id)}")
        wait_until(
            lambda: self._run_checked(f"squeue -h -t all -j {shlex.quote(scheduler_id)} -o %T").strip() != "COMPLETING"
        )
        # Skip the 2-minute requeue delay. slurmd rejects a start in the same second as the kill as revoked.
        self._run_checked(f"scontrol update job={shlex.quote(scheduler_id)} StartTime=now+2")

    def remove_job(self, scheduler_id):
        self._run_checked(f"scancel {shlex.quote(scheduler_id)}")

    def list_jobs(self):
        return self._run_checked("squeue -h -r -o %i").split()

    def count_submissions(self):
        """Return the number of accepted submissions. An array counts as one."""
        return len(
            re.findall(r"_slurm_rpc_submit_batch_job: JobId=", (self.log_directory / "slurmctld.log").read_text())
        )
