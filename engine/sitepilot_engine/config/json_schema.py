"""A JSON Schema of the TOML files, for completion and hover text in editors."""

from typing import Any

import msgspec

from sitepilot_engine.config.file_schema import FileKeys

# Indexed by key, or by `StructName.key` if the key has another meaning in that table.
_KEY_DESCRIPTIONS = {
    "policy": "Failure handling for the run.",
    "FileKeys.sites": "Where tasks run, by name. Default: your own sites.toml, else this machine.",
    "tasks": "Groups of tasks: each has a command template and its parameters.",
    "retries": "Retries after failures attributed to the task. With 0, no command starts twice. Default: 2.",
    "keep_going": "With false, the first failed task stops new submissions. Default: true.",
    "no_retry_on": "Exit codes that are not retried.",
    "trust_exit_code": "With true, exit 0 is success even if a declared output is missing. Default: false.",
    "strict_shell": "With false, only a command's last line and last pipeline stage can fail it. Default: true.",
    "restarts": "With false, the scheduler may never restart a task automatically. Default: true.",
    "relaunch": 'Which running tasks may be killed and started elsewhere. Default: "slow-site".',
    "notify": "A command to run when the run ends or needs attention. It receives $SITEPILOT_MESSAGE.",
    "idle_timeout": "Kill and retry an attempt that uses no CPU and writes nothing for this long. 0: never.",
    "give_up_after": "How long a headless run waits with no usable site before it exits 3.",
    "queue": "The scheduler's queue or partition.",
    "account": "The account that jobs are charged to.",
    "directives": "Lines passed to the scheduler unchanged.",
    "setup": "Shell lines run before tasks, as in a login shell.",
    "env": "Environment variables for tasks. $NAME is not expanded. In a group, values take placeholders.",
    "scheduler": 'With "local", tasks run on the host itself; with "allocation", in the engine\'s own job.',
    "host": "An alias of your SSH config, or user@host. Default: this machine.",
    "ssh_config": "Default: ~/.ssh/config.",
    "transport": 'Default: "auto", which is "openssh" (your own ssh) where the SSH config needs it, else "paramiko".',
    "workdir": "The parent of each run's directory on the site. Expands $NAME and {username}. Default: ~/sitepilot.",
    "SiteKeys.directory": "The working directory of command lists.",
    "slots": "The maximum number of concurrent tasks.",
    "pack": "Whether one job runs many tasks.",
    "job_nodes": "The nodes of each job, for a queue with a minimum size. Each node runs a worker. Default: 1.",
    "min_status_interval": "The minimum interval between job status queries, also when one is urgent.",
    "kill_grace": 'The time between SIGTERM and SIGKILL when sitepilot stops a task. Default: "5s".',
    "ranks": "MPI processes per task, each with `cores`; {ranks} in its command.",
    "nodes": "Nodes per task; `gpus` and `memory` are for each. Default: the fewest that hold its ranks.",
    "ahead": "The duration of work to queue on the site, which continues while the engine is disconnected.",
    "python": "The interpreter for function tasks, which starts after `setup`.",
    "apps": "The path of each program on this site.",
    "paths": "Placeholders whose value is a path on this site. A value may contain the site's variables.",
    "initial_score": "The site's initial health score, from 0 to 1.",
    "node_cores": "The maximum number of cores that one job may request.",
    "node_memory": "The maximum memory that one job may request.",
    "node_gpus": "The maximum number of GPUs that one job may request.",
    "max_walltime": "The maximum walltime that one job may request.",
    "max_array_size": "The largest job array. 1 disables arrays.",
    "omit_requests": "Resources that size the packing but are not requested, because the scheduler rejects them.",
    "shared_files": "False for an HTCondor pool whose nodes cannot access workdir.",
    "status_interval": 'The interval between job status queries. Default: "30s".',
    "file_grace": 'How long a file may take to appear after its job has ended. Default: "60s".',
    "name": "Its tasks are NAME.1, NAME.2 and so on.",
    "command": "A shell command, in which {name} is replaced by the value of a parameter.",
    "table": "A CSV, TSV or .xlsx file. Its header names parameters, and each row is a task.",
    "sheet": "The sheet of an .xlsx table.",
    "sweep": "Parameters, crossed with each other and with the table. Each is a list, a range or a glob.",
    "inputs": 'Files, directories or globs to upload. "@group" means the outputs of predecessors in that group.',
    "outputs": "Files, directories or globs to download from the successful attempt.",
    "site_outputs": "Outputs that stay on the site until `fetch` or `clean`.",
    "temporary_outputs": "Outputs that stay on the site, and are deleted when their last reader is done.",
    "source": "The input's file, directory or glob on this machine.",
    "path": "The input's path in the task's directory.",
    "writable": "Give the task its own copy of an input over 16 MiB. Default: false.",
    "site_inputs": "Files, directories or globs that are already on the site. A task runs only where they exist.",
    "local_scratch": "Run on the node's own disk, and save only the outputs and checkpoint. Default: false.",
    "checkpoint": "Files or directories copied from one attempt to the next.",
    "directory": "Run in this existing directory, not a new one.",
    "after": "Groups to wait for. A task waits for those of their tasks that share its parameters.",
    "allow_failed": "Run with the outputs of the predecessors that succeeded, even if others failed.",
    "sites": "The sites that the group may use. Default: all.",
    "on": "Overrides for this group on one site.",
    "cores": "Cores per task; {cores} in its command. Default: 1.",
    "container": "An Apptainer or Singularity image: a local file, an absolute path on the site, or a URL.",
    "gpus": "GPUs per task. Default: 0.",
    "walltime": 'Per task: a limit, "auto", or an increasing list. A task that exceeds one is retried with the next.',
    "memory": 'Per task: a limit, "auto", or an increasing list. A task that exceeds one is retried with the next.',
    "from": "The first value.",
    "to": "The last value, which is included.",
    "step": "Default: 1.",
    "format": 'The format of each value, such as "06d" or ".2f".',
    "site": "The site on which the glob is expanded. Default: this machine.",
    "from_group": "An earlier group. The glob is matched against its outputs, once all of its tasks are done.",
    "glob": "The paths that match, sorted. ** matches nested directories.",
}


def build_json_schema() -> dict[str, Any]:
    schema = msgspec.json.schema(FileKeys)
    for table_name, definition in schema["$defs"].items():
        for key, key_schema in definition["properties"].items():
            key_schema["description"] = _KEY_DESCRIPTIONS.get(f"{table_name}.{key}") or _KEY_DESCRIPTIONS[key]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
