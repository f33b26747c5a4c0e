"""The messages of the control socket. Each connection carries one request and one response.

Tags and encoded field names are the wire format: after a release, changing one needs a new `CONTROL_PROTOCOL_VERSION`.
`RpcEnvelope.version` and `RpcResponse.error_message` never change, so that any two versions can report a mismatch.
"""

from msgspec import Raw, Struct, field

from sitepilot_engine.model.actions import Action
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.model.login_prompts import LoginPrompt
from sitepilot_engine.model.open_groups import OpenGroup
from sitepilot_engine.model.reruns import StalePolicy

CONTROL_PROTOCOL_VERSION = 2


class RpcEnvelope(Struct):
    version: int = 1  # version 1 sent its request without an envelope
    request: Raw = Raw()  # an RpcRequest, decoded only if `version` matches


class ApplyActionRequest(Struct, tag="Act"):
    action: Action
    request_id: str  # the same in each retransmission, so that the action is applied once


class RunScriptRequest(Struct, tag="RunScript"):
    """Reads from a site through the engine's login."""

    site: str
    script: str
    timeout_seconds: float
    connect_timeout_seconds: float = 0  # how long the engine waits for its connection to `site`


class ListPromptsRequest(Struct, tag="Watch"):
    """Also tells the engine that a user can respond to login prompts."""


class AnswerPromptRequest(Struct, tag="Answer"):
    site: str
    text: str | None  # None declines the prompt


class LoginRequest(Struct, tag="Login"):
    site: str


class ReloadRequest(Struct, tag="Reload"):
    files: tuple[str, ...]  # absolute paths; empty: the run's own files
    working_directory: str  # of the client, in which a command list runs
    stale_policy: StalePolicy | None
    changed_site_inputs: tuple[tuple[str, int, str], ...] = ()  # a group, a task number and the input's location


class AddTasksRequest(Struct, tag="AddTasks"):
    groups: list[OpenGroup]


class ReleaseRunRequest(Struct, tag="ReleaseRun"):
    """Stops an engine whose script has ended, and leaves its jobs running for the next engine."""


type RpcRequest = (
    ApplyActionRequest
    | AddTasksRequest
    | ReleaseRunRequest
    | ReloadRequest
    | RunScriptRequest
    | ListPromptsRequest
    | AnswerPromptRequest
    | LoginRequest
)


class RpcResponse(Struct):
    error_message: str = field(default="", name="refusal")
    text: str = ""  # the result of an action
    script_result: CommandResult | None = None
    login_prompts: dict[str, LoginPrompt] = field(default={}, name="questions")  # by site
