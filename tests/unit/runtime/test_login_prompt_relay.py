"""LoginPromptRelay waits for a response only while a client can give one."""

from concurrent.futures import ThreadPoolExecutor

from sitepilot_engine.model.login_prompts import LoginPrompt
from sitepilot_engine.runtime.login_prompts import LoginPromptRelay
from tests.support.waiting import wait_until

CODE_PROMPT = LoginPrompt("Code:", is_secret=True)


def test_prompt_without_client_returns_none():
    assert LoginPromptRelay().prompt_user("second", CODE_PROMPT) is None


def test_interactive_prompt_waits_until_answered_or_declined(monkeypatch):
    monkeypatch.setattr("sitepilot_engine.runtime.login_prompts.WATCHER_TIMEOUT_SECONDS", 0)
    relay = LoginPromptRelay()
    relay.is_interactive = True
    with ThreadPoolExecutor() as executor:
        answered, declined = (executor.submit(relay.prompt_user, site, CODE_PROMPT) for site in ("first", "second"))
        wait_until(lambda: len(relay.poll_prompts()) == 2)
        relay.answer_prompt("first", "123")
        relay.decline_all_prompts()
        assert (answered.result(), declined.result()) == ("123", None)
