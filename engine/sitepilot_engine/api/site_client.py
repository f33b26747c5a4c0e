"""Runs read-only scripts on a run's sites: through the running engine's login, or else through a login of its own."""

import threading

from sitepilot_engine.api.rpc_client import send_optional_request
from sitepilot_engine.errors import NotFoundError, RunStateError
from sitepilot_engine.model.command_result import CommandResult
from sitepilot_engine.model.login_prompts import PromptCallback
from sitepilot_engine.model.plan import Site
from sitepilot_engine.model.rpc_messages import RunScriptRequest
from sitepilot_engine.store.reader import open_reader
from sitepilot_engine.store.run_directory import RunDirectory
from sitepilot_engine.transport.interface import ConnectionFailure, LoginRequiredError
lazy from sitepilot_engine.catalog.catalog import Catalog
lazy from sitepilot_engine.site_io.session import LOG_SHELL_NAME, SiteSession

_CONNECT_TIMEOUT_SECONDS = 5
_SCRIPT_TIMEOUT_SECONDS = 45  # with the connect timeout, below the control socket's response timeout


class SiteClient:
    """Thread-safe. While no engine is running, it keeps one session for each site that it has used."""

    def __init__(self, run_directory: RunDirectory, prompt_user: PromptCallback) -> None:
        self.run_directory, self._prompt_user = run_directory, prompt_user
        self._sessions_lock = threading.Lock()
        self._sessions: dict[str, SiteSession] = {}
        self._login_errors: dict[str, str] = {}  # by site; repeating a rejected login could lock the account

    def run_script(self, site: str, script: str, timeout_seconds: float = _SCRIPT_TIMEOUT_SECONDS) -> CommandResult:
        """Run `script` as `SiteSession.run_script` does. Raise UsageError if `site` is unreachable."""
        request = RunScriptRequest(site, script, timeout_seconds, self._get_connect_timeout(site))
        if (response := send_optional_request(self.run_directory, request)) and response.script_result:
            return response.script_result
        try:
            return self._get_session(site).run_script(LOG_SHELL_NAME, script, timeout_seconds)
        except ConnectionFailure as error:
            if failed_session := self._sessions.pop(site, None):
                failed_session.close()
            raise RunStateError(f"{site} is unreachable: {error}") from None

    def close(self) -> None:
        with self._sessions_lock:
            while self._sessions:
                self._sessions.popitem()[1].close()

    def _get_connect_timeout(self, site: str) -> float:
        """Return how long the engine should wait for its connection to `site`: not at all if that has failed."""
        with open_reader(self.run_directory) as reader:
            status = reader.read_status()
        is_unreachable = status and site in status.sites and status.sites[site].stale_since is not None
        return 0 if is_unreachable else _CONNECT_TIMEOUT_SECONDS

    def _get_session(self, site: str) -> SiteSession:
        with self._sessions_lock:
            if site in self._login_errors:
                raise LoginRequiredError(self._login_errors[site])
            if session := self._sessions.get(site):
                return session
            site_config = get_site_config(Catalog.open(self.run_directory.catalog_directory), site)
            session = SiteSession(site_config, self.run_directory.read_info().id, self.run_directory.path)
            try:
                session.connect(self._prompt_user)
            except LoginRequiredError as error:
                self._login_errors[site] = str(error)
                raise
            self._sessions[site] = session
            return session


def get_site_config(catalog: Catalog, site: str) -> Site:
    if site not in catalog.plan.sites:
        raise NotFoundError(f'The site "{site}" was removed from the run\'s configuration.')
    return catalog.plan.sites[site]
