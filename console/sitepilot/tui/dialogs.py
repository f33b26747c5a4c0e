"""Modal dialogs for confirmations and text input."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from textual import events
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from sitepilot.tui.widgets.key_bar import KeyBar, KeyHint
from sitepilot_engine.errors import UsageError
from sitepilot_engine.formatting import sanitize_text


class Dialog[Result](ModalScreen[Result | None]):
    """The base of all dialogs. Escape closes it with the result None."""

    def __init__(self, title: str, text: str, hints: Sequence[KeyHint]) -> None:
        super().__init__()
        self.title_text, self.text = sanitize_text(title), sanitize_text(text).strip()
        self._hints = hints

    def compose_fields(self) -> ComposeResult:
        yield from ()

    def compose(self) -> ComposeResult:
        with Vertical() as container:
            container.border_title = Content(self.title_text)
            yield Static(self.text, markup=False)
            yield from self.compose_fields()
            yield KeyBar(lambda: self._hints)

    def handle_key_name(self, key: str) -> None:
        if key == "escape":
            self.close_with_result(None)

    def close_with_result(self, result: Result | None) -> None:
        if self.is_active:  # buffered keys can arrive after the dialog has closed
            self.dismiss(result)

    def on_key(self, event: events.Key) -> None:
        self.handle_key_name(event.key)
        if not self.is_active:  # the result may exit the app, which then cannot look up the key's bindings
            event.stop()

    def on_click(self, event: events.Click) -> None:
        event.stop()
        self.handle_key_name(event.style.meta.get("command", ""))


class DialogOption[Result](NamedTuple):
    key: str
    label: str
    result: Result


class ChoiceDialog[Result](Dialog[Result]):
    """Each option has its own key. Enter selects none, so that it cannot confirm a destructive action by accident."""

    def __init__(
        self,
        title: str,
        text: str,
        options: Sequence[DialogOption[Result]],
        dismiss_label: str = "cancel",
        dismiss_key: str = "n",
    ) -> None:
        hints = [KeyHint(option.key, option.label, option.key) for option in options]
        super().__init__(title, text, [*hints, KeyHint("esc", dismiss_label, "escape")])
        self._results_by_key = {option.key: option.result for option in options}
        self._dismiss_key = dismiss_key

    def handle_key_name(self, key: str) -> None:
        if key in self._results_by_key:
            self.close_with_result(self._results_by_key[key])
        else:
            super().handle_key_name("escape" if key == self._dismiss_key else key)


class InputDialog[Result](Dialog[Result]):
    """Reads one line. If `parse_input` raises UsageError, the dialog shows the error and stays open."""

    AUTO_FOCUS = "Input"

    def __init__(
        self,
        title: str,
        text: str,
        submit_label: str,
        parse_input: Callable[[str], Result],
        initial_value: str = "",
        *,
        is_secret: bool = False,
    ) -> None:
        super().__init__(title, text, [KeyHint("enter", submit_label, "submit"), KeyHint("esc", "cancel", "escape")])
        self._parse_input = parse_input
        self._input = Input(initial_value, password=is_secret, compact=True)
        self._input.cursor_blink = False
        self._error_label = Static(markup=False, classes="validation-error")

    def compose_fields(self) -> ComposeResult:
        yield self._input
        yield self._error_label

    def on_mount(self) -> None:
        self.set_focus(self._input)

    def show_error(self, message: str) -> None:
        self._error_label.update(sanitize_text(message))

    def handle_key_name(self, key: str) -> None:
        if key != "submit":
            return super().handle_key_name(key)
        try:
            return self.close_with_result(self._parse_input(self._input.value))
        except UsageError as error:
            return self.show_error(str(error))

    def on_input_submitted(self) -> None:
        self.handle_key_name("submit")
