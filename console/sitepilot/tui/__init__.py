"""The operator console: a Textual app that displays and controls a run through its RunHandle."""
