"""Helpers for tests of transports."""

import subprocess
from contextlib import closing

from sitepilot_engine.transport.remote_shell import RemoteShell


class ScriptedPrompter:
    """A PromptCallback that records its prompts, returns `responses` in order, and then declines."""

    def __init__(self, *responses):
        self.responses = list(responses)
        self.prompts = []

    def __call__(self, prompt):
        self.prompts.append(prompt)
        return self.responses.pop(0) if self.responses else None


def assert_transport_works(transport, *responses):
    """Assert that the login consumes exactly `responses`, and that a shell then runs a command."""
    prompter = ScriptedPrompter(*responses)
    transport.connect(prompter)
    assert len(prompter.prompts) == len(responses), prompter.prompts
    with closing(RemoteShell(transport)) as shell:
        assert shell.run("echo $((6 * 7))", 30).stdout == b"42\n"


def is_process_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(int(pid))], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")
