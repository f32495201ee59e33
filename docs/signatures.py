"""Writes signatures.md from the package's source: `python docs/signatures.py`.

It reads the source and not the objects, so that annotations and defaults appear as they were written.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_overloads

from agent_fsm import Event

PAGE = Path(__file__).with_suffix(".md")
MODULES = ("", ".testing", ".server", ".integrations.mcp", ".integrations.temporal", ".models.local")
OTHERS = {
    ".core.errors": ["Failure"],
    ".diagram": ["Diagram"],
    ".models.base": ["Request", "Completion", "Sink"],
    ".runtime.inputs": ["MessageOptions"],
    ".runtime.updates": ["Update"],
    ".stores.base": ["ConversationInfo"],
}
"""Classes that a user meets, though no `__all__` has them."""
SEAMS = {"for_session", "unfinished", "overdue", "run_turn", "runner", "keep_in", "urls_before", "bill", "is_free"}
"""Members that only the package itself uses."""
DECLARATIONS = {
    "State",
    "Transition",
    "Branch",
    "Workflow",
    "Query",
    "Limits",
    "Price",
    "RetryPolicy",
    "Window",
    "Summary",
}
DECLARATIONS |= {"MemoryStore", "SQLiteStore", "PostgresStore", "Image", "File"}
"""Classes that a user only constructs. Their methods, and what they inherit, are the engine's."""
GIVEN = {"Context", "Ticket", "MCPServer"}
"""Classes whose constructor a user never calls."""
WIDTH = 110
INTRODUCTION = """\
# Signatures

The public classes and functions, with their defaults. `make diagrams` writes this page from the code. A class that
lists fields takes them as arguments, by keyword after `_: KW_ONLY`. Events and errors are in the
[reference](reference.md).

<!-- fmt:off -->
"""

Function = ast.FunctionDef | ast.AsyncFunctionDef


def write() -> str:
    parts = [INTRODUCTION]
    for suffix in (*MODULES, *OTHERS):
        module = import_module(f"agent_fsm{suffix}")
        parts.append(f"## {module.__name__}\n")
        for name in OTHERS.get(suffix) or module.__all__:
            if _is_shown(thing := getattr(module, name)):
                parts.append(_entry(name, thing))
    return "\n".join(parts)


def _is_shown(thing: Any) -> bool:
    """Events and errors have their tables in the reference."""
    return not (inspect.ismodule(thing) or (isinstance(thing, type) and issubclass(thing, Event | Exception)))


def _entry(name: str, thing: Any) -> str:
    if isinstance(thing, UnionType):
        return f"### {name}\n\nAny of {', '.join(f'`{each.__name__}`' for each in get_args(thing))}.\n"
    node = _parse(thing)
    if isinstance(node, ast.ClassDef):
        code = "\n".join(_class(thing))
    else:
        code = "\n".join(_signature(_parse(each)) for each in get_overloads(thing) or [thing])
    return f"### {name}\n\n{_summary(node)}\n\n```pyi\n{code}\n```\n"


def _parse(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _summary(node: ast.ClassDef | Function) -> str:
    return " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())


def _class(kind: type) -> Iterator[str]:
    """Its own members and those that it inherits from our classes, as one class."""
    members: dict[str, str] = {}
    is_declaration = kind.__name__ in DECLARATIONS
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("agent_fsm.") and (base is kind or not is_declaration):
            members |= _members(_parse(base), has_methods=not is_declaration)
    if kind.__name__ in GIVEN:
        del members["__init__"]
    constructor = [members.pop("__init__")] if "__init__" in members else []
    yield f"class {kind.__name__}{_type_parameters(_parse(kind))}:" + ("" if constructor or members else " ...")
    yield from (textwrap.indent(member, "    ") for member in [*constructor, *members.values()])


def _members(node: ast.ClassDef, *, has_methods: bool) -> dict[str, str]:
    members: dict[str, str] = {}
    for member in node.body:
        match member:
            case ast.AnnAssign(target=ast.Name(id=name)) if "init=False" not in ast.unparse(member):
                member.value = _default(member.value)
                members[name] = ast.unparse(member)
            case ast.Assign(targets=[ast.Name(id=name)]) if name.isupper():
                members[name] = ast.unparse(member)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) if has_methods or name == "__init__":
                if not any(ast.unparse(each).endswith(".setter") for each in member.decorator_list):
                    members[name] = _signature(member)
    return {name: text for name, text in members.items() if _is_public(name)}


def _default(value: ast.expr | None) -> ast.expr | None:
    """A field's default, without the `field(...)` around it."""
    if not (isinstance(value, ast.Call) and ast.unparse(value.func) == "field"):
        return value
    options = {each.arg: each.value for each in value.keywords}
    factory = options.get("default_factory")
    return ast.Call(factory, [], []) if factory else options.get("default")


def _is_public(name: str) -> bool:
    return name in ("_", "__init__") or not (name.startswith("_") or name in SEAMS)


def _signature(node: Function) -> str:
    decorators = [ast.unparse(each) for each in node.decorator_list]
    returns = ast.unparse(node.returns) if node.returns else "Any"
    if {"property", "cached_property"} & {*decorators}:
        return f"{node.name}: {returns}  # property"
    head = "".join(f"@{each}\n" for each in decorators if each in ("classmethod", "overload", "asynccontextmanager"))
    head += f"{'async ' if isinstance(node, ast.AsyncFunctionDef) else ''}def {node.name}{_type_parameters(node)}("
    parameters = [re.sub("^(.*?: .*?)=", r"\1 = ", each) for each in _split(ast.unparse(node.args))]
    line = f"{head}{', '.join(parameters)}) -> {returns}: ..."
    if len(line) <= WIDTH:
        return line
    return "\n".join([head, *(f"    {each}," for each in parameters), f") -> {returns}: ..."])


def _type_parameters(node: ast.ClassDef | Function) -> str:
    return f"[{', '.join(map(ast.unparse, node.type_params))}]" if node.type_params else ""


def _split(parameters: str) -> list[str]:
    """Cut at the commas that are outside brackets."""
    parts: list[str] = []
    for piece in parameters.split(", "):
        if parts and sum(map(parts[-1].count, "([{")) > sum(map(parts[-1].count, ")]}")):
            parts[-1] += f", {piece}"
        else:
            parts.append(piece)
    return parts


if __name__ == "__main__":
    PAGE.write_text(write(), encoding="utf-8")
