"""The commands of the fake PBS server, with the messages and exit codes of OpenPBS."""

import getopt
import os
import re
import signal
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.servers.fake_pbs.cluster import SERVER_NAME, USER_NAME, FakeCluster, FakeJob

VERSION = "23.06.06"
QUEUE_WALLTIMES = {"workq": "48:00:00", "short": "00:10:00"}
RESOURCES = {"select", "place", "walltime", "ncpus", "mem", "ngpus"}


class CommandError(Exception):
    """A failed command. `args` is (exit_code, message)."""


@dataclass
class CommandInvocation:
    """One invocation of `command`, which the method `_run_<command>` implements."""

    cluster: FakeCluster
    command: str
    home_directory: str
    cwd: str
    script: bytes | None
    exit_code: int = 0
    stdout_chunks: list[str] = field(default_factory=list)
    stderr_chunks: list[str] = field(default_factory=list)

    def execute_command(self, arguments):
        """Return (exit_code, stdout, stderr), or None if the client must resend the request with `script`."""
        if arguments == ["--version"]:
            return 0, f"pbs_version = {VERSION}\n", ""
        if not self.cluster.is_up and self.command != "fake_control":
            return (
                255,
                "",
                f"Connection refused\n{self.command}: cannot connect to server {SERVER_NAME} (errno=15010)\n",
            )
        try:
            getattr(self, f"_run_{self.command}")(arguments)
        except EOFError:
            return None
        except getopt.GetoptError as error:
            self._report_error(2, f"invalid option -- '{error.opt}'\nusage: {self.command} [options]")
        except CommandError as error:
            self._report_error(*error.args)
        return self.exit_code, "".join(self.stdout_chunks), "".join(self.stderr_chunks)

    def _run_qsub(self, arguments):
        option_pairs, paths = getopt.getopt(arguments, "A:hj:J:l:m:M:N:o:p:P:q:r:S:v:VW:")
        options = dict(option_pairs)
        if not paths and self.script is None:
            raise EOFError
        try:
            script = Path(self.cwd, paths[0]).read_bytes() if paths else self.script
        except OSError as error:
            raise CommandError(1, f"script file:: {error.strerror}") from None
        queue = options.get("-q", "workq")
        if queue not in QUEUE_WALLTIMES:
            raise CommandError(170, "Unknown queue")
        resources = _parse_resources(
            [value for option, value in option_pairs if option == "-l"], QUEUE_WALLTIMES[queue]
        )
        indices = [None]
        if "-J" in options:
            first, last = map(int, options["-J"].split("-"))
            if last <= first:
                raise CommandError(2, "illegal -J value")
            if options.get("-r") == "n":
                raise CommandError(2, " cannot submit non-rerunable Array Job")
            indices = range(first, last + 1)
        predecessor_id = options.get("-W", "").partition("depend=afterany:")[2]
        if re.search(r"\[\d", predecessor_id):
            raise CommandError(2, "illegal -W value")
        limit = self.cluster.queue_limit
        if limit is not None and len(self.cluster.list_active_jobs()) + len(indices) > limit:
            raise CommandError(38, "would exceed complex's per-user limit")
        number, name = self.cluster.submission_count, options.get("-N", Path(paths[0]).name if paths else "STDIN")
        output_path = os.path.join(self.cwd, options.get("-o", f"{name}.o{number}"))
        elements = [
            FakeJob(
                number=number,
                index=index,
                name=name,
                queue=queue,
                account=options.get("-A", ""),
                resources=resources,
                walltime=_parse_seconds(resources["walltime"]),
                is_rerunnable=options.get("-r") != "n",
                predecessor_id=predecessor_id,
                output_path=output_path.replace("^array_index^", str(index)),
                home_directory=self.home_directory,
                holds="u" if "-h" in options else "",
            )
            for index in indices
        ]
        self.cluster.add_jobs(elements, script)
        self.stdout_chunks.append(f"{number}{'[]' if '-J' in options else ''}.{SERVER_NAME}\n")

    def _run_qstat(self, arguments):
        option_pairs, scheduler_ids = getopt.getopt(arguments, "BQftu:wx")
        options = dict(option_pairs)
        if "-B" in options:
            attributes = {"default_queue": "workq", "max_array_size": 10000, "pbs_version": VERSION}
            self._print_record(
                f"Server: {SERVER_NAME}", attributes | {"job_history_enable": self.cluster.is_history_enabled}
            )
        elif "-Q" in options:
            for queue, walltime in QUEUE_WALLTIMES.items():
                self._print_record(f"Queue: {queue}", {"queue_type": "Execution", "resources_max.walltime": walltime})
        elif "-x" in options and not self.cluster.is_history_enabled:
            self._report_error(0, f"PBS is not configured to maintain job history {' '.join(scheduler_ids)}")
        elif options.get("-u", USER_NAME) == USER_NAME:
            listed_jobs = self.cluster.jobs if "-x" in options else self.cluster.active_jobs
            all_jobs = (job for elements in listed_jobs.values() for job in elements)
            hint = ", use -x or -H to obtain historical job information"
            for job in (
                self._iter_jobs(scheduler_ids, "-x" in options, "{} Job has finished" + hint)
                if scheduler_ids
                else all_jobs
            ):
                record = self._build_record(job)
                if "-f" in options:
                    self._print_record(f"Job Id: {job.id}", record, wrap="-w" not in options)
                else:
                    self.stdout_chunks.append(
                        f"{job.id:17} {job.name:16} {USER_NAME:16} {0:8} {record['job_state']} {job.queue}\n"
                    )

    def _run_pbsnodes(self, arguments):
        if "-l" in arguments:
            self.stdout_chunks += [
                f"{node:20} down node down: communication closed\n" for node in self.cluster.down_nodes
            ]
            return
        for node in self.cluster.nodes:
            self._print_record(
                node,
                {
                    "resources_available.mem": "16gb",
                    "resources_available.ncpus": self.cluster.cores,
                    "resources_available.ngpus": 2,
                },
            )

    def _run_qdel(self, arguments):
        option_pairs, scheduler_ids = getopt.getopt(arguments, "W:")
        for job in self._iter_jobs(scheduler_ids):
            is_forced = ("-W", "force") in option_pairs
            if job.process and job.node in self.cluster.down_nodes:
                if is_forced:
                    self.cluster.delete_job(job, force=True)
                else:
                    self._report_unreachable_node(job)
            elif job.state != "F" and not job.is_hung:  # for a hung job, OpenPBS's qdel never returns
                self.cluster.delete_job(job, force=is_forced)

    def _run_qsig(self, arguments):
        option_pairs, scheduler_ids = getopt.getopt(arguments, "s:")
        name = dict(option_pairs).get("-s", "TERM")
        suspension_signals = {"suspend": ("S", signal.SIGSTOP), "resume": ("R", signal.SIGCONT)}
        for job in self._iter_running_jobs(scheduler_ids):
            if job.node in self.cluster.down_nodes:
                self._report_unreachable_node(job)
            elif not job.is_hung:
                job.state, number = suspension_signals.get(name) or (
                    job.state,
                    signal.Signals[f"SIG{name.removeprefix('SIG')}"],
                )
                job.send_signal(number)

    def _run_qhold(self, scheduler_ids):
        for job in self._iter_jobs(scheduler_ids):
            job.holds = "u"

    def _run_qrls(self, scheduler_ids):
        for job in self._iter_jobs(scheduler_ids):
            job.holds = ""

    def _run_qrerun(self, scheduler_ids):
        for job in self._iter_running_jobs(scheduler_ids):
            if job.is_rerunnable:
                job.terminate("rerun", delay_seconds=0)
            else:
                self._report_error(190, f"job is not rerunnable {job.id}")

    def _run_fake_control(self, arguments):
        """Inject a fault or change a server setting. PBS has no such command."""
        match arguments:
            case ["up" | "history" as setting, value]:
                setattr(self.cluster, "is_up" if setting == "up" else "is_history_enabled", value == "True")
            case ["queue_limit", value]:
                self.cluster.queue_limit = None if value == "None" else int(value)
            case ["hang", name]:
                for job in self._iter_jobs([name]):
                    job.is_hung = True
            case ["node_down", node]:
                self.cluster.down_nodes.add(node)
            case ["purge", name]:
                for job in self._iter_jobs([name]):
                    if job.state != "F":
                        self.cluster.delete_job(job, force=True)
            case ["submissions"]:
                self.stdout_chunks.append(str(self.cluster.submission_count))

    def _iter_jobs(self, scheduler_ids, include_finished=False, finished_message="Job has finished {}"):
        for name in scheduler_ids:
            parts = re.fullmatch(rf"(\d+)(?:\[(\d*)\])?(?:\.{SERVER_NAME})?", name)
            number = int(parts[1]) if parts else None
            known_jobs = self.cluster.jobs if self.cluster.is_history_enabled else self.cluster.active_jobs
            elements = [job for job in known_jobs.get(number, ()) if not parts[2] or job.index == int(parts[2])]
            if not elements:
                self._report_error(153, f"Unknown Job Id {name}")
            elif number not in self.cluster.active_jobs and not include_finished:
                self._report_error(35, finished_message.format(name))
            else:
                yield from elements

    def _iter_running_jobs(self, scheduler_ids):
        for job in self._iter_jobs(scheduler_ids):
            if job.process:
                yield job
            else:
                self._report_error(168, f"Request invalid for state of job {job.id}")

    def _build_record(self, job):
        has_unmet_dependency = self.cluster.has_unmet_dependency(job)
        holds = job.holds + ("s" if has_unmet_dependency else "")
        record = {
            "Job_Name": job.name,
            "Job_Owner": f"{USER_NAME}@{SERVER_NAME}",
            "job_state": "H" if job.state == "Q" and holds and job.index is None else job.state,
            "queue": job.queue,
            "Account_Name": job.account,
            "depend": has_unmet_dependency and f"afterany:{job.predecessor_id}@{SERVER_NAME}",
            "exec_host": job.node and f"{job.node}/0",
            "Hold_Types": holds or "n",
            "Output_Path": f"{SERVER_NAME}:{job.output_path}",
            "Rerunable": str(job.is_rerunnable),
            **{f"Resource_List.{name}": value for name, value in job.resources.items()},
            "substate": job.state == "F" and job.kill_reason == "delete" and 91,
            "comment": job.comment,
            "run_count": job.start_count,
            "Exit_status": "" if job.exit_status is None else str(job.exit_status),
        }
        if job.state == "F" and job.number in self.cluster.active_jobs:
            record["job_state"] = "X"
            if not self.cluster.is_history_enabled:
                record |= {"exec_host": "", "run_count": 0, "comment": "Subjob finished", "Exit_status": "0"}
        return {name: value for name, value in record.items() if value}

    def _print_record(self, heading, attributes, wrap=True):
        self.stdout_chunks.append(f"{heading}\n")
        for name, value in attributes.items():
            line = f"    {name} = {value}"
            self.stdout_chunks.append(("\n\t".join(re.findall(".{1,79}", line)) if wrap else line) + "\n")
        self.stdout_chunks.append("\n")

    def _report_unreachable_node(self, job):
        self._report_error(222, f"Server could not connect to MOM {job.id}")

    def _report_error(self, exit_code, message):
        self.exit_code = exit_code
        self.stderr_chunks.append(f"{self.command}: {message}\n")


def _parse_resources(resource_lists, max_walltime):
    resources = dict(item.split("=", 1) for items in resource_lists for item in items.split(","))
    for name in resources.keys() - RESOURCES:
        raise CommandError(187, f"Unknown resource Resource_List.{name}")
    if "select" in resources and (conflicts := resources.keys() & {"ncpus", "mem", "ngpus"}):
        raise CommandError(1, f'"-lresource=" cannot be used with "select" or "place", resource is: {conflicts.pop()}')
    if _parse_seconds(resources.setdefault("walltime", max_walltime)) > _parse_seconds(max_walltime):
        raise CommandError(188, "Job violates queue and/or server resource limits")
    return {"ncpus": "1"} | dict(re.findall(r"(\w+)=(\w+)", resources.get("select", ""))) | resources


def _parse_seconds(text):
    return sum(int(part) * 60**index for index, part in enumerate(reversed(text.split(":"))))
