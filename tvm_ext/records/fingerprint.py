"""A hash of a template's code, so that records of an earlier form of it can be told apart.

It covers the functions, classes and constants that the template reaches, in its own package and
in this one. It is taken from syntax trees, so comments, docstrings, annotations, layout and the
version of Python do not count. Neither does the code of our public helpers: see `frozen`.
"""

import ast
import dataclasses
import dis
import enum
import functools
import hashlib
import linecache
import sys
import sysconfig
import types
from collections.abc import Iterator

import numpy as np

from tvm_ext.records import frozen

_UNHASHED_FIELDS = {"annotation", "returns", "type_comment", "decorator_list", "kind", "ctx"}
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
#: Wherever these are installed, they are not the user's code.
_FOUNDATIONS = ("tvm", "tvm_ffi", "numpy")
_SCALARS = (str, bytes, int, float, range, type(None), enum.Enum, np.generic)
#: What these do has no bearing on a kernel's code.
_BYSTANDERS = (
    "tvm_ext.support.errors",
    "tvm_ext.support.progress",
    "tvm_ext.autotvm",
    "tvm_ext.kernels.config",
    "tvm_ext.workloads",
)


def fingerprint(*parts: object) -> str:
    """The hash of `parts`, which are functions and plain values, and of all that they use."""
    modules = (getattr(getattr(part, "func", part), "__module__", None) for part in parts)
    walk = _Walk({"tvm_ext", *(module.partition(".")[0] for module in modules if module)})
    walk.visit(parts)
    return walk.digest.hexdigest()[:16]


class _Walk:
    def __init__(self, packages: set[str]) -> None:
        self.digest = hashlib.sha256()
        self._packages = packages
        self._seen: dict[int, object] = {}

    def visit(self, value: object) -> None:
        value = frozen.in_place_of(value)
        if isinstance(value, _SCALARS):
            self._add(repr(value))
        elif isinstance(value, tuple | list):
            self._add(f"{len(value)} items")
            for item in value:
                self.visit(item)
        elif isinstance(value, frozenset):
            self._add(repr(sorted(repr(each) for each in value if isinstance(each, _SCALARS))))
        elif isinstance(value, np.ndarray):
            self.digest.update(value.tobytes())
        elif isinstance(value, types.MethodType):
            self.visit((value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            self.visit((value.func, value.args, sorted(value.keywords.items())))
        elif isinstance(value, property):
            self.visit(value.fget)
        elif isinstance(value, functools.cached_property):
            self.visit(value.func)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self._visit_once(value)

    def _visit_once(self, value: object) -> None:
        if isinstance(value, frozen.Part):
            for item in value.stream():
                if isinstance(item, str):
                    self._add(item)
                else:
                    self.visit(item)
            return
        if isinstance(value, types.FunctionType):
            if self._is_followed(value.__globals__.get("__name__")):
                self._function(value)
        elif isinstance(value, type):
            if self._is_followed(value.__module__):
                members = sorted(vars(value).items())
                self._named([pair for pair in members if _is_written_member(*pair)])
                self.visit(value.__bases__)
        elif isinstance(value, types.ModuleType):
            if self._is_followed(value.__name__):
                members = sorted(vars(value).items())
                self._named([pair for pair in members if not pair[0].startswith("__")])
            return
        elif dataclasses.is_dataclass(value):
            fields = dataclasses.fields(value)
            self.visit((type(value), [getattr(value, field.name) for field in fields]))
        elif self._is_followed(type(value).__module__):
            self.visit(type(value))
        self.visit(getattr(value, "__wrapped__", None) if callable(value) else None)

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._add(_code_text(code))
        self.visit((function.__defaults__, sorted((function.__kwdefaults__ or {}).items())))
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self._named([(name, _contents(cell)) for name, cell in cells])
        used, mentioned = _names(code)
        for name in used:
            value = function.__globals__.get(name)
            if value is sys.modules["tvm_ext"]:
                self._named(frozen.members_of_package(mentioned))
            elif isinstance(value, types.ModuleType) and self._is_followed(value.__name__):
                # A module that is passed around whole may be used for anything in it.
                members = [(each, vars(value)[each]) for each in mentioned if each in vars(value)]
                self._named(members or [(name, value)])
            elif value is not None:
                self._named([(name, value)])

    def _named(self, values: list[tuple[str, object]]) -> None:
        """Lists, dicts and sets count only if named as constants: others are caches or tallies."""
        for name, value in values:
            if not isinstance(value, list | dict | set):
                self.visit(value)
            elif name.isupper() and "CACHE" not in name:
                items = list(value.items()) if isinstance(value, dict) else value
                self.visit(frozenset(items) if isinstance(items, set) else items)

    def _is_followed(self, module: str | None) -> bool:
        if not module or module.startswith(_BYSTANDERS):
            return False
        if module.partition(".")[0] in _FOUNDATIONS:
            return False
        if module.partition(".")[0] in self._packages:
            return True
        file = getattr(sys.modules.get(module), "__file__", None)
        return isinstance(file, str) and not file.startswith(_LIBRARY_FOLDERS)

    def _add(self, text: str) -> None:
        self.digest.update(text.encode(errors="replace") + b"\0")


def _is_written_member(name: str, value: object) -> bool:
    """Python adds members of its own to a class, and they differ between its versions."""
    if name.startswith("__"):
        return name in ("__call__", "__post_init__") or (
            name == "__init__" and getattr(value, "__code__", _NO_CODE).co_filename[0] != "<"
        )
    return name not in ("_make", "_replace", "_asdict", "_abc_impl")


_NO_CODE = compile("", "<none>", "exec")


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


@functools.cache
def _names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that `code` reads, and all the names that it mentions."""
    steps = [step for each in _nested(code) for step in dis.get_instructions(each)]
    used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return sorted(used), sorted({name for each in _nested(code) for name in each.co_names})


def _code_text(code: types.CodeType) -> str:
    source = "".join(linecache.getlines(code.co_filename))
    if text := _definitions(source).get((code.co_name, code.co_firstlineno)):
        return text
    # Code typed at a prompt has no source.
    steps = (step for each in _nested(code) for step in dis.get_instructions(each))
    return repr(
        [
            (step.opname, sorted(map(repr, step.argval)))
            if isinstance(step.argval, frozenset)
            else (step.opname, None if isinstance(step.argval, types.CodeType) else step.argval)
            for step in steps
        ]
    )


@functools.lru_cache(maxsize=256)
def _definitions(source: str) -> dict[tuple[str, int], str]:
    """The text of each function, by its name and first line."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    found: dict[tuple[str, int], str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            found[node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])] = (
                _text(node)
            )
        elif isinstance(node, ast.Lambda):
            found["<lambda>", node.lineno] = found.get(("<lambda>", node.lineno), "") + _text(node)
    return found


def _text(node: object) -> str:
    if isinstance(node, list):
        return f"[{','.join(_text(each) for each in node if not _is_remark(each))}]"
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (
        f"{name}={_text(value)}"
        for name, value in ast.iter_fields(node)
        if name not in _UNHASHED_FIELDS and value not in (None, [])
    )
    return f"{type(node).__name__}({','.join(fields)})"


def _is_remark(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
