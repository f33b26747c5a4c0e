"""Sends the records of the engine's loggers to a file in the run directory, for bug reports."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import TextIOWrapper
from logging.handlers import RotatingFileHandler
from typing import override

from sitepilot_engine.store.run_directory import RunDirectory, open_owner_only

MAX_LOG_BYTES = 5_000_000
_RECORD_FORMAT = "%(asctime)s %(levelname)s [%(threadName)s] %(name)s: %(message)s"


class _DiagnosticLogHandler(RotatingFileHandler):
    @override
    def _open(self) -> TextIOWrapper:
        return open(self.baseFilename, "a", encoding="utf-8", errors="backslashreplace", opener=open_owner_only)

    @override
    def handleError(self, record: logging.LogRecord) -> None:
        """Drop `record`. The default prints a traceback for each record while the disk is full."""


@contextmanager
def enable_diagnostic_log(run_directory: RunDirectory) -> Iterator[None]:
    """Log to the run's diagnostic log inside the block. The caller holds the run's lock, so it is the only writer."""
    handler = _DiagnosticLogHandler(
        run_directory.diagnostic_log_path, maxBytes=MAX_LOG_BYTES, backupCount=1, delay=True
    )
    handler.setFormatter(logging.Formatter(_RECORD_FORMAT))
    logger = logging.getLogger("sitepilot_engine")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()
