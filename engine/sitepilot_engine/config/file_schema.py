"""The keys of a TOML file and their types, which define both the decoder and the JSON Schema."""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, defstruct, field, structs

from sitepilot_engine.model.plan import TransportName
from sitepilot_engine.model.scheduler_registry import SchedulerName

MAX_COUNT = 1_000_000

type OrUnset[T] = T | UnsetType
type Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
type PositiveCount = Annotated[int, Meta(ge=1, le=MAX_COUNT)]
type Duration = Annotated[str, Meta(examples=["30m", "5h", "5:00:00"])]
type Seconds = Annotated[float, Meta(ge=0, le=1e9)]
type Size = Annotated[str, Meta(examples=["500M", "4G"])]


class TomlTable(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    def get_explicit_values(self, table_type: type[TomlTable] | None = None) -> dict[str, object]:
        """Return the keys whose value is not UNSET, limited to the fields of `table_type` if it is given."""
        values = {name: getattr(self, name, UNSET) for name in (table_type or self).__struct_fields__}
        return {name: value for name, value in values.items() if value is not UNSET}


class TaskPolicyKeys(TomlTable, frozen=True):
    """The keys of [policy] that a group can override."""

    retries: OrUnset[Count] = UNSET
    keep_going: OrUnset[bool] = UNSET
    no_retry_on: OrUnset[tuple[Annotated[int, Meta(ge=1, le=255)], ...]] = UNSET
    trust_exit_code: OrUnset[bool] = UNSET
    strict_shell: OrUnset[bool] = UNSET
    restarts: OrUnset[bool] = UNSET
    relaunch: OrUnset[Literal["slow-site", "overdue", "never"]] = UNSET
    idle_timeout: OrUnset[Duration | Seconds] = UNSET


class PolicyKeys(TaskPolicyKeys, frozen=True):
    """Failure handling for the run."""

    notify: OrUnset[str] = UNSET
    give_up_after: OrUnset[Duration | Seconds] = UNSET


class JobKeys(TomlTable, frozen=True):
    """Job settings that a site, a group and a group's `on.SITE` table can each set."""

    queue: OrUnset[str] = UNSET
    account: OrUnset[str] = UNSET
    directives: tuple[str, ...] = ()
    setup: str = ""
    env: dict[str, str | int] = {}


class SiteKeys(JobKeys, frozen=True):
    """A site: a host and its scheduler."""

    scheduler: SchedulerName = "local"
    host: str = ""
    ssh_config: str = ""
    transport: TransportName = "auto"
    workdir: str = ""
    directory: str = ""
    slots: OrUnset[PositiveCount] = UNSET
    pack: bool = True
    job_nodes: OrUnset[PositiveCount] = UNSET
    ahead: OrUnset[Duration] = UNSET
    apps: dict[str, str] = {}
    python: OrUnset[str] = UNSET
    paths: dict[str, str] = {}
    initial_score: Annotated[float, Meta(ge=0, le=1)] = 1.0
    node_cores: OrUnset[PositiveCount] = UNSET
    node_memory: OrUnset[Size] = UNSET
    node_gpus: OrUnset[Count] = UNSET
    max_walltime: OrUnset[Duration] = UNSET
    max_array_size: OrUnset[PositiveCount] = UNSET
    omit_requests: tuple[Literal["gpus", "memory"], ...] = ()
    shared_files: bool = True
    status_interval: OrUnset[Duration | Seconds] = UNSET
    min_status_interval: OrUnset[Duration | Seconds] = UNSET
    kill_grace: OrUnset[Duration | Seconds] = UNSET
    file_grace: OrUnset[Duration | Seconds] = UNSET


class ResourceKeys(JobKeys, frozen=True):
    """The resources of each task. A list for walltime or memory gives the limits for successive retries."""

    cores: OrUnset[PositiveCount | str] = UNSET  # a string has a placeholder
    gpus: OrUnset[Count | str] = UNSET
    container: OrUnset[str] = UNSET
    ranks: OrUnset[PositiveCount] = UNSET
    nodes: OrUnset[PositiveCount] = UNSET
    walltime: OrUnset[Duration | tuple[Duration, ...]] = UNSET
    memory: OrUnset[Size | tuple[Size, ...]] = UNSET


class SweepKeys(TomlTable, frozen=True):
    """A range (from, to, step, format), or the files that match a glob."""

    first: OrUnset[int | float] = field(default=UNSET, name="from")
    to: OrUnset[int | float] = UNSET
    step: OrUnset[int | float] = UNSET
    format: OrUnset[str] = UNSET
    glob: OrUnset[str] = UNSET
    site: OrUnset[str] = UNSET
    from_group: OrUnset[str] = UNSET


class InputKeys(TomlTable, frozen=True):
    """An input with another path in the task's directory, or one that the task modifies."""

    source: str
    path: str = ""
    writable: bool = False


if TYPE_CHECKING:

    class _ResourceAndPolicyKeys(ResourceKeys, TaskPolicyKeys, frozen=True): ...

else:  # Structs use slots, so at run time only one base class can have fields.
    _ResourceAndPolicyKeys = defstruct(
        "_ResourceAndPolicyKeys",
        [(key.name, key.type, key.default) for key in structs.fields(TaskPolicyKeys)],
        bases=(ResourceKeys,),
        module=__name__,
    )


class GroupKeys(_ResourceAndPolicyKeys, frozen=True, kw_only=True):
    """A group of tasks: a command template and its parameters."""

    name: str
    command: str
    table: OrUnset[str] = UNSET
    sheet: str = ""
    sweep: dict[str, tuple[str | int | float | bool, ...] | SweepKeys] = field(default_factory=dict)
    inputs: tuple[str | InputKeys, ...] = ()
    outputs: tuple[str, ...] = ()
    site_outputs: tuple[str, ...] = ()
    temporary_outputs: tuple[str, ...] = ()
    site_inputs: tuple[str, ...] = ()
    checkpoint: tuple[str, ...] = ()
    local_scratch: bool = False
    directory: str = ""
    after: tuple[str, ...] = ()
    allow_failed: bool = False
    sites: OrUnset[tuple[str, ...]] = UNSET
    on: dict[str, ResourceKeys] = field(default_factory=dict)

    def list_inputs(self) -> list[InputKeys]:
        return [InputKeys(source=entry) if isinstance(entry, str) else entry for entry in dict.fromkeys(self.inputs)]

    def list_outputs(self) -> tuple[str, ...]:
        """Return the outputs of every retention."""
        return (*self.outputs, *self.site_outputs, *self.temporary_outputs)


class FileKeys(TomlTable, frozen=True):
    """A sitepilot configuration file."""

    policy: OrUnset[PolicyKeys] = UNSET
    sites: dict[str, SiteKeys] = {}
    tasks: tuple[GroupKeys, ...] = ()
