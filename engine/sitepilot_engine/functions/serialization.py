"""Pickles calls for `runner.py`, bundles the caller's own modules, and unpickles results and exceptions."""

import base64
import hashlib
import io
import pickle
import site
import sys
import sysconfig
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, override

import cloudpickle

from sitepilot_engine.errors import TaskError
from sitepilot_engine.functions.runner import EXCEPTION_MARKER, PICKLE_PROTOCOL, SCRIPT_MEMBER

_OWN_PACKAGES = ("sitepilot", "sitepilot_engine", "__main__", "__mp_main__")


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that was raised on a site. Its text is the traceback there."""


class _ReferencePickler(pickle.Pickler):
    """Pickles functions and classes by name, which works across Python versions."""

    uses_script = False

    @override
    def reducer_override(self, obj: object) -> Any:
        if (
            callable(obj) and getattr(obj, "__module__", None) == "__main__"
        ):  # also a wrapper, such as `functools.cache`
            if not _get_script_path():
                raise pickle.PicklingError("it is defined interactively")
            self.uses_script = True
        return NotImplemented


def pickle_call(function: Callable[..., object], arguments: tuple[object, ...], keywords: dict[str, object]) -> bytes:
    """Return the content of a call file: a header, and the call by name or, if that is impossible, by value."""
    call, buffer = (function, arguments, keywords), io.BytesIO()
    header: dict[str, object] = {"required_version": None, "script_path": None}
    try:
        (pickler := _ReferencePickler(buffer, PICKLE_PROTOCOL)).dump(call)
        body = buffer.getvalue()
        if pickler.uses_script:
            header |= {"script_path": str(_get_script_path()), "script_package": sys.modules["__main__"].__package__}
    except pickle.PicklingError, AttributeError:
        body, header["required_version"] = cloudpickle.dumps(call, PICKLE_PROTOCOL), sys.version_info[:2]
    return pickle.dumps(header, PICKLE_PROTOCOL) + body


class ModuleBundle:
    """A reproducible zip file of the script, cloudpickle and each imported module that is not installed."""

    def __init__(self) -> None:
        self._module_count = len(sys.modules)
        modules = dict(_iter_own_modules())
        self._specs = [(module, module.__spec__) for module in modules]
        sources = dict(source for module, path in modules.items() for source in _iter_sources(module, path))
        if script_path := _get_script_path():
            sources[SCRIPT_MEMBER] = script_path
        directories = {f"{parent}/" for name in sources for parent in Path(name).parents[:-1]}  # namespace packages
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as bundle:
            for name in sorted(sources.keys() | directories):
                bundle.writestr(zipfile.ZipInfo(name), sources[name].read_bytes() if name in sources else b"")
        self.content = buffer.getvalue()
        self.digest = hashlib.sha256(self.content).digest()

    def is_current(self) -> bool:
        """Return whether no module has been imported or reloaded since this bundle was built."""
        return len(sys.modules) == self._module_count and all(module.__spec__ is spec for module, spec in self._specs)


def unpickle_exception(stdout: bytes) -> BaseException | None:
    """Return the exception that `runner.py` appended to `stdout`, or None if there is none."""
    _, marker, encoded = stdout.rpartition(EXCEPTION_MARKER.encode())
    if not marker:
        return None
    traceback_text, pickled_error = pickle.loads(base64.b64decode(encoded.partition(b"\n")[0]))
    error: BaseException = TaskError(traceback_text.rstrip().rpartition("\n")[2])
    with suppress(Exception):  # its class may exist only on the site
        error = pickle.loads(pickled_error)
    error.__cause__ = RemoteTraceback(f"\n{traceback_text}")
    return error


def _get_script_path() -> Path | None:
    path = getattr(sys.modules["__main__"], "__file__", None)
    return Path(path) if path and Path(path).is_file() else None


def _iter_own_modules() -> Iterator[tuple[ModuleType, Path]]:
    installed_roots = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in _OWN_PACKAGES and (path := _get_source_path(module)):
            is_installed = "site-packages" in path.parts or any(map(path.is_relative_to, installed_roots))
            if not is_installed or module is cloudpickle:
                yield module, path


def _iter_sources(module: ModuleType, path: Path) -> Iterator[tuple[str, Path]]:
    """Yield the name in the bundle and the path of each source file. A package is included whole."""
    stem = module.__name__.replace(".", "/")
    if path.name == "__init__.py":
        yield from ((f"{stem}/{each.relative_to(path.parent)}", each) for each in path.parent.rglob("*.py"))
    else:
        yield f"{stem}.py", path


def _get_source_path(module: ModuleType) -> Path | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(file) if isinstance(file, str) and file.endswith(".py") and Path(file).is_file() else None
