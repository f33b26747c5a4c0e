"""Runs one pickled call on a site: `python runner.py MODULES.zip CALL RESULT`.

It needs only the standard library of Python 3.9 or later. A return value is pickled to RESULT. An exception exits 1, so
that the attempt counts as a failure, and is appended to stdout, since a failed attempt's outputs are not collected.
"""

from __future__ import annotations

import os
import pickle
import sys
import types
import zipimport

TYPE_CHECKING = False  # every call starts an interpreter, so modules that are slow to import are imported on demand
if TYPE_CHECKING:
    import ast
    from collections.abc import Iterator
    from typing import Any, NoReturn

EXCEPTION_MARKER = "\nsitepilot-exception:"
PICKLE_PROTOCOL = 5
SCRIPT_MEMBER = "script.txt"  # the caller's `__main__`, in MODULES.zip
_HAS_EAGER_ANNOTATIONS = sys.version_info < (3, 14)  # the site's Python may be older than the caller's


class _ScriptBoundary(BaseException):
    """The caller's script has reached its first use of sitepilot, so all that its functions can use is defined."""


def _stop_script(*_arguments: object, **_keywords: object) -> NoReturn:
    raise _ScriptBoundary


def _compile_code(path: str, source: bytes | ast.Module) -> types.CodeType:
    """Compile the caller's code, whose annotations may be valid only if they are not evaluated."""
    flags = annotations.compiler_flag if _HAS_EAGER_ANNOTATIONS else 0
    code: types.CodeType = compile(source, path, "exec", flags, dont_inherit=True)
    return code


def _split_imports(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield `import a, b` as two statements, so that each can fail by itself."""
    import ast

    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (ast.copy_location(ast.Import([alias]), statement) for alias in statement.names)
        else:
            yield statement


def _load_script(path: str, source: str, package: str | None) -> None:
    """Execute the caller's script as `__main__` for unpickling, without the code under its `__main__` guard."""
    import ast
    import linecache

    module = types.ModuleType("__sitepilot_main__")
    vars(module).update(__file__=path, __package__=package)
    sys.modules["__main__"] = sys.modules[module.__name__] = module
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    statements = ast.parse(source, path).body
    futures = [each for each in statements if isinstance(each, ast.ImportFrom) and each.module == "__future__"]
    for statement in _split_imports(statements):
        try:
            exec(_compile_code(path, ast.Module([*futures, statement], [])), vars(module))
        except _ScriptBoundary:
            break
        except ImportError as error:
            if not isinstance(statement, (ast.Import, ast.ImportFrom)):
                raise
            # The script may import a library, such as an optimizer, that only the caller's machine needs.
            print(f"sitepilot: skipped line {statement.lineno} of {path}: {error}", file=sys.stderr)
    module.__name__ = "__main__"  # so that the caller can unpickle instances of the script's classes
    for value in list(vars(module).values()):
        if isinstance(value, (type, types.FunctionType)) and value.__module__ == "__sitepilot_main__":
            value.__module__ = "__main__"


def _run_call(modules_path: str, call_path: str) -> bytes:
    with open(call_path, "rb") as file:
        header = pickle.load(file)
        if required_version := header["required_version"]:
            if tuple(required_version) != sys.version_info[:2]:
                raise RuntimeError(
                    "closures, lambdas and notebook functions need Python {}.{} on the site, but {} is {}.{}. ".format(
                        *required_version, sys.executable, *sys.version_info[:2]
                    )
                    + "Set `python` for the site, or define the function at the top level of a module."
                )
        elif header["script_path"]:
            source = zipimport.zipimporter(modules_path).get_data(SCRIPT_MEMBER).decode()
            _load_script(header["script_path"], source, header["script_package"])
        function, arguments, keywords = pickle.load(file)
    return _pickle_value(function(*arguments, **keywords))


def _pickle_value(value: object) -> bytes:
    pickler: Any = sys.modules.get("cloudpickle", pickle)
    return bytes(pickler.dumps(value, PICKLE_PROTOCOL))


def _report_exception(error: BaseException) -> None:
    import base64
    import traceback

    traceback_text = traceback.format_exc()
    try:
        pickled_error = _pickle_value(error)
    except Exception:  # the caller then raises TaskError with the traceback
        pickled_error = b""
    print(EXCEPTION_MARKER + base64.b64encode(pickle.dumps((traceback_text, pickled_error), PICKLE_PROTOCOL)).decode())
    print(traceback_text, end="", file=sys.stderr)


def main(modules_path: str, call_path: str, result_path: str) -> int:
    sys.path[0] = modules_path = os.path.abspath(modules_path)
    result_path = os.path.abspath(result_path)  # the function may change the working directory
    if _HAS_EAGER_ANNOTATIONS:
        vars(zipimport)["_compile_source"] = _compile_code  # zipimport of 3.9 has no public hook
    placeholder = sys.modules["sitepilot"] = types.ModuleType("sitepilot")
    vars(placeholder).update(dict.fromkeys(("Executor", "Run", "list_runs", "open_run", "start_run"), _stop_script))
    vars(placeholder).update(TaskError=Exception, UsageError=Exception, CommandResult=object, TaskFuture=list)
    try:
        result = _run_call(modules_path, call_path)
    except BaseException as error:
        _report_exception(error)
        return 1
    with open(result_path, "wb") as file:
        file.write(result)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
