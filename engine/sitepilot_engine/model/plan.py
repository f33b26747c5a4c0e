"""A run's validated configuration. Times are seconds and sizes are bytes. `catalog.json` stores these types."""

import posixpath
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct, field

from sitepilot_engine.model.scheduler_registry import SchedulerName

type TransportName = Literal["auto", "paramiko", "openssh"]
type Resource = Literal["walltime", "memory"]  # each is also the outcome of an attempt that exceeded its limit
type Value = str | int | float | bool
type Retention = Literal["local", "site", "temporary"]  # an output of `outputs`, `site_outputs` or `temporary_outputs`
type Pairs = tuple[tuple[str, str], ...]

DEFAULT_KILL_GRACE_SECONDS = 5


PYTHON_VARIABLE = "SITEPILOT_PYTHON"  # the site's `python`, in its `env`


class Policy(Struct, frozen=True, kw_only=True):
    retries: int = 2
    keep_going: bool = True
    no_retry_on: tuple[int, ...] = ()
    trust_exit_code: bool = False
    strict_shell: bool = True
    restarts: bool = True
    relaunch: Literal["slow-site", "overdue", "never"] = "slow-site"
    idle_timeout: float | None = None  # None or 0: an idle attempt is never killed
    notify: str = ""
    notify_directory: str = ""  # where `notify` runs: the directory of the file that sets it
    give_up_after: float | None = None  # the stall timeout of a headless run; None: derived from the task duration

    @property
    def is_at_most_once(self) -> bool:
        """Whether a command must never start twice, whatever caused its failure."""
        return self.retries == 0


class Site(Struct, frozen=True, kw_only=True):
    name: str
    scheduler: SchedulerName = "local"
    host: str = ""  # empty: this machine
    ssh_config: str = ""  # an absolute path; empty: the user's own
    transport: TransportName = "auto"
    workdir: str = (
        ""  # may contain variables and `{username}`, start with `~` or, with a host, be relative; empty: the default
    )
    directory: str = ""  # where command lists run on this site
    slots: int = 1
    has_default_slots: bool = False  # `slots` is not set, so the size of the nodes can adjust it
    pack: bool = True
    job_nodes: int = 1
    ahead: float = 0
    queue: str = ""
    account: str = ""
    directives: tuple[str, ...] = ()
    setup: str = ""
    env: Pairs = ()
    apps: Pairs = ()
    paths: Pairs = ()  # placeholders; a value may contain the site's variables
    initial_score: float = 1.0
    node_cores: int | None = None
    node_memory: int | None = None
    node_gpus: int | None = None
    max_walltime: float | None = None
    max_array_size: int | None = None
    omit_requests: tuple[Literal["gpus", "memory"], ...] = ()  # they size the packing, but the scheduler rejects them
    shared_files: bool = True  # false: an HTCondor pool whose nodes do not see `workdir`
    status_interval: float = 30  # between status queries
    min_status_interval: float = 0
    kill_grace: float = DEFAULT_KILL_GRACE_SECONDS  # between the worker's SIGTERM and its SIGKILL
    file_grace: float = 60  # how long a file may take to appear after its job has ended

    @property
    def is_batch(self) -> bool:
        """Whether its jobs go through a queue."""
        return self.scheduler != "local"

    @property
    def is_allocation(self) -> bool:
        """Whether its jobs run on the nodes of the batch job that the engine runs in."""
        return self.scheduler == "allocation"


class ResourceRequirements(Struct, frozen=True, kw_only=True):
    """A group's requests on one site: the site's keys, overridden by the group's, and then by its `on.SITE`."""

    queue: str = ""
    account: str = ""
    directives: tuple[str, ...] = ()
    setup: str = ""
    env: Pairs = ()
    cores: int = 1
    gpus: int = 0
    ranks: int = 0  # MPI processes, each with `cores`; 0: no MPI
    nodes: int = 0  # 0: the fewest that hold the ranks
    container: str = ""
    walltime: tuple[float, ...] = ()  # steps
    memory: tuple[int, ...] = ()  # steps
    is_walltime_auto: bool = False  # an estimate precedes the steps
    is_memory_auto: bool = False

    def is_auto(self, resource: Resource) -> bool:
        return self.is_walltime_auto if resource == "walltime" else self.is_memory_auto


class ResourceVariantIndex(Struct, frozen=True):
    """The resources of a group with `has_task_resources`. It is computed from the parameters, and not stored."""

    by_task: Sequence[int]  # each task's variant: the index of the first task with the same resources
    get_requirements: Callable[[int, str], ResourceRequirements | None]  # from a task number and a site's name


class Group(Struct, frozen=True, kw_only=True):
    name: str
    command: str  # with its placeholders
    policy: Policy
    requirements: dict[str, ResourceRequirements] = field(name="needs")  # for each site that the group may use
    base_directory: str = field(default="", name="base")  # absolute; inputs and outputs are relative to it
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()  # of every retention
    temporary_outputs: tuple[str, ...] = ()
    checkpoint: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    sweep_sources: tuple[str, ...] = ()  # the `from_group` of its sweeps
    site_inputs: tuple[str, ...] = ()
    allow_failed: bool = False
    pins_zero_retries: bool = field(default=False, name="starts_once")  # its own `retries = 0` cannot be overridden
    is_open: bool = False  # a client adds similar tasks to it while the run is live
    has_task_directories: bool = field(default=False, name="own_directories")  # `directory` differs between tasks
    has_task_resources: bool = False  # resources differ between tasks, and `requirements` has the largest of each


class Plan(Struct, frozen=True, kw_only=True):
    policy: Policy
    sites: dict[str, Site]
    groups: dict[str, Group]  # in topological order, and otherwise in file order


class Input(Struct, frozen=True):
    base_directory: str = field(name="base")  # absolute, on this machine
    path: str  # a file, directory or glob; absolute, or relative to `base_directory`
    is_glob: bool = field(default=False, name="glob")
    destination: str = ""  # in the attempt's directory; for a glob, the directory that receives the matches
    is_writable: bool = False
    group: str = ""  # for "@group", which is then `path`

    @property
    def is_external(self) -> bool:
        return is_external_path(self.path)

    def get_destination(self, match: str = "") -> str:
        """Return the path in the attempt's directory of this input, or of one `match` of its glob."""
        path = match or self.path
        if self.destination and not self.is_glob:
            return self.destination
        if self.destination or self.is_external:
            name = posixpath.basename(posixpath.normpath(posixpath.join(self.base_directory, path)))
            return posixpath.normpath(posixpath.join(self.destination, name))
        return path


def is_external_path(normalized_path: str) -> bool:
    """Return whether the path is absolute, or leads out of the directory that it is relative to."""
    return normalized_path.startswith(("/", "../")) or normalized_path == ".."


class SiteInput(Struct, frozen=True):
    name: str  # its entry in `site_inputs`, with the placeholders
    path: str  # absolute, or with a home prefix
    is_glob: bool


class Output(Struct, frozen=True):
    path: str
    is_glob: bool = field(default=False, name="glob")  # a parameter's `*` is literal, and is escaped as by glob.escape
    retention: Retention = "local"


class Container(Struct, frozen=True):
    image: str  # a URL, or a path on the site that may start with `~` or be relative to the attempt's directory
    has_gpus: bool = False
    bind_paths: tuple[str, ...] = ()  # on the site, besides the attempt's own directories


class TaskSpec(Struct, frozen=True, kw_only=True):
    """One task on one site, with every placeholder substituted."""

    command: str
    directory: str = ""  # an existing one on the site, which may start with `~`; empty: a new one
    inputs: tuple[Input, ...] = ()
    outputs: tuple[Output, ...] = ()
    has_site_inputs: bool = False
    local_scratch: bool = False
    strict_shell: bool = False  # the group's policy; false for sitepilot's own commands
    container: Container | None = None
    checkpoint: tuple[str, ...] = ()


class PinnedSpecification(Struct, frozen=True):
    """The specification that a live attempt started with, stored because the configuration has changed since."""

    spec: TaskSpec
    base_directory: str
