"""A file that reserves disk space, so that a run can still record a full disk and be cancelled."""

from contextlib import suppress
from pathlib import Path

from sitepilot_engine.store.run_directory import open_owner_only

_RESERVE_BYTES = 512 * 1024


class DiskReserve:
    def __init__(self, run_path: Path) -> None:
        self._path = run_path / "reserve"

    def allocate_space(self) -> bool:
        """Create the reserve, and return whether it exists.

        Twice its size must be free, because the space that `release_space` freed does not show a recovery.
        """
        try:
            if self._path.exists() and self._path.stat().st_size == _RESERVE_BYTES:
                return True
            with open(self._path, "wb", opener=open_owner_only) as file:
                file.write(bytes(2 * _RESERVE_BYTES))
                file.truncate(_RESERVE_BYTES)
        except OSError:
            self.release_space()
            return False
        return True

    def release_space(self) -> None:
        with suppress(OSError):
            self._path.unlink()
