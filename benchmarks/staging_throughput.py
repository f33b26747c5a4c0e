"""Staging throughput against `tar` piped through `ssh`, over one loopback sshd."""

import os
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks import measurement
from benchmarks.measurement import measure_median_seconds, measure_seconds, print_result_row
from sitepilot_engine.model.plan import Site
from sitepilot_engine.transport.factory import create_transport
from sitepilot_engine.transport.remote_shell import RemoteShell
from sitepilot_engine.transport.stream import ScriptStream
from tests.support.servers.sshd import SshServer
from tests.support.staging import StagingFixture

WORKLOADS = {"10,000 small files": (10_000, 1000), "one file of 1 GB": (1, 10**9)}  # file count, bytes per file
TRANSPORT_NAMES = ("paramiko", "openssh")


def create_files(directory, file_count, size_bytes):
    directory.mkdir(parents=True)
    block = os.urandom(min(size_bytes, 10**6))
    for index in range(file_count):
        with open(directory / f"{index}.dat", "wb") as file:
            file.writelines([block] * (size_bytes // len(block)))


def measure_seconds_after_sync(function, *arguments):
    os.sync()
    return measure_seconds(function, *arguments)


def create_ssh_transport(sshd, transport_name):
    site = Site(name="site", host=sshd.host, ssh_config=str(sshd.ssh_config), transport=transport_name)
    return create_transport(site)


def measure_tar(sshd, source_directory, scratch_directory):
    """Return the seconds of an upload and of a download, each with its login. tar does not call fsync."""
    ssh = f"ssh -F {shlex.quote(str(sshd.ssh_config))} {sshd.host}"
    archive, extract = f"tar -C {source_directory} -cf - data", f"tar -C {scratch_directory} -xf -"
    durations = []
    for command in (f"{archive} | {ssh} {shlex.quote(extract)}", f"{ssh} {shlex.quote(archive)} | {extract}"):
        durations.append(measure_seconds_after_sync(subprocess.check_call, ["sh", "-c", command]))
        shutil.rmtree(scratch_directory / "data")
    return durations


def measure_staging(transport_name, sshd, source_directory, scratch_directory):
    """Return the seconds of an upload and of a download, each with its login. The download includes fsync."""
    transport = create_ssh_transport(sshd, transport_name)
    staging_directory = Path(tempfile.mkdtemp(dir=scratch_directory))
    staging = StagingFixture(staging_directory, transport)

    def upload_inputs(spec):
        transport.connect(lambda _: None)
        assert isinstance(staging.upload_inputs(spec), str)

    def collect_outputs(spec):
        transport.connect(lambda _: None)
        assert staging.collect_outputs(spec) is None

    local_path = (source_directory / "data").rename(staging.base_directory / "data")
    upload_seconds = measure_seconds_after_sync(upload_inputs, staging.create_transfer(["data"]))
    transport.close()
    spec = staging.create_finished_attempt({}, ["data"])
    local_path.rename(staging.get_attempt_path(spec) / "data")
    download_seconds = measure_seconds_after_sync(collect_outputs, spec)
    transport.close()
    local_path.rename(source_directory / "data")
    shutil.rmtree(staging_directory)
    return upload_seconds, download_seconds


def report_throughput(label, *arguments):
    """Print the best of `round_count` rounds for each transport and direction, relative to tar."""
    variants = {"tar": measure_tar} | {name: partial(measure_staging, name) for name in TRANSPORT_NAMES}
    samples = {name: [] for name in variants}
    for _ in range(measurement.round_count):
        for name, measure_variant in variants.items():
            samples[name].append(measure_variant(*arguments))
    for name in TRANSPORT_NAMES:
        for index, direction in enumerate(("upload", "download")):
            seconds, tar_seconds = (min(sample[index] for sample in samples[key]) for key in (name, "tar"))
            detail = f"{seconds:.2f} s; tar through ssh {tar_seconds:.2f} s"
            print_result_row(f"{label}, {direction}, {name}", tar_seconds / seconds, "times", detail=detail)


def report_latency_during_transfer(sshd, transport_name):
    """Print the maximum round trip of a command while 1 GB is downloaded over the same connection."""

    def download_stream():
        with ScriptStream(transport, f"head -c {10**9} /dev/zero", 60) as stream, open(os.devnull, "wb") as sink:
            shutil.copyfileobj(stream, sink)

    with closing(create_ssh_transport(sshd, transport_name)) as transport, ThreadPoolExecutor() as pool:
        transport.connect(lambda _: None)
        run_command = partial(RemoteShell(transport).run, "true", 60)
        idle_seconds = measure_median_seconds(20, run_command)
        transfer, max_seconds = pool.submit(download_stream), 0
        while wait([transfer], 0.02).not_done:
            max_seconds = max(max_seconds, measure_seconds(run_command))
        transfer.result()
    label = f"slowest command during a transfer, {transport_name}"
    print_result_row(label, max_seconds * 1000, "ms", detail=f"{idle_seconds * 1000:.1f} ms idle")


def main():
    with tempfile.TemporaryDirectory() as directory, SshServer(Path(directory, "sshd")) as sshd:
        source_directory, scratch_directory = Path(directory, "source"), Path(directory, "scratch")
        scratch_directory.mkdir()
        for label, (file_count, size_bytes) in WORKLOADS.items():
            create_files(source_directory / "data", file_count, size_bytes)
            report_throughput(label, sshd, source_directory, scratch_directory)
            shutil.rmtree(source_directory)
        for transport_name in TRANSPORT_NAMES:
            report_latency_during_transfer(sshd, transport_name)
