"""Reading a function's parameters and docstring, as its author meant them."""

import inspect
import re
import sys
from annotationlib import Format, get_annotations
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from types import FrameType, SimpleNamespace
from typing import Any, get_origin, get_type_hints

lazy import docstring_parser

from agent_fsm.agents.context import Context
from agent_fsm.agents.json_schemas import as_parameters
from agent_fsm.agents.repairs import repair
from agent_fsm.agents.schemas import Validator, add_description, annotated_texts
from agent_fsm.core.annotations import signature_of, types_in
from agent_fsm.models.base import Schema

_HEADING = r"^ *(?:Args|Arguments|Params|Parameters):? *(?:\n *-+ *)?$"
_EMPTY_SECTION = re.compile(_HEADING + r"(?:\s*\Z|\n\n+(?=\S)|\n(?=[A-Z][\w ]*:$))", re.MULTILINE)


@dataclass(frozen=True)
class Signature:
    """How a function is offered and called."""

    schema: Schema
    parse: Callable[[str], dict[str, Any]]
    """From a call's JSON to keyword arguments. It raises a ValidationError."""
    context_parameter: str | None = None
    repair: Callable[[str], str] = str
    """From a call's JSON to the JSON that `parse` acts on, which is what a hook or a person should see."""


def with_repairs(given: Signature) -> Signature:
    """A signature from elsewhere, such as an MCP server. Its `parse` may check nothing, so repairs come first."""
    schema = replace(given.schema, json_schema=as_parameters(given.schema.json_schema))
    mend = partial(repair, schema=schema.json_schema)
    return replace(given, schema=schema, parse=lambda text: given.parse(mend(text)), repair=mend)


def read_signature(
    function: Callable[..., Any], name: str, description: str | None, scope: Mapping[str, Any]
) -> Signature:
    """`scope` is what `local_names` gave when the function was made a tool."""
    source = _source(function)
    module = sys.modules.get(getattr(source, "__module__", ""))
    local = {**scope, **local_names(function)}
    names = {**getattr(source, "__globals__", vars(module) if module else {}), **local}
    bound: dict[str, Any] = {}
    if isinstance(function, partial):
        bound = function.keywords
        # After update_wrapper, a partial would report the parameters that it has filled.
        signature = signature_of(partial(function.func, *function.args))
    else:
        signature = signature_of(function)

    offered, context_parameter = [], None
    for parameter in signature.parameters.values():
        if parameter.name in bound or not _is_passed_by_name(parameter):
            continue
        annotation = _resolve(parameter, names)
        if _is_context(annotation):
            context_parameter = parameter.name
        else:
            offered.append(parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=annotation))

    # Pydantic validates a call to this stand-in by the function's own rules, without running the function.
    def arguments(**values: Any) -> dict[str, Any]:
        return values

    arguments.__module__ = "builtins"
    arguments.__signature__ = inspect.Signature(offered)  # type: ignore[attr-defined]
    arguments.__annotations__ = {
        p.name: p.annotation for p in offered if p.annotation is not p.empty
    }
    validator: Validator[dict[str, Any]] = Validator(arguments, name, names)
    json_schema = as_parameters(validator.json_schema)
    properties = json_schema["properties"]
    hidden = {context_parameter, *bound}
    text, notes = _split_docstring(_docstring(function), {*properties, *hidden})
    for parameter in offered:
        texts = [*annotated_texts(parameter.annotation), notes.get(parameter.name, "")]
        add_description(properties.get(parameter.name, {}), *texts)
    schema = Schema(name, description or text, json_schema)
    return Signature(schema, validator.parse, context_parameter, validator.repair)


def _is_passed_by_name(parameter: inspect.Parameter) -> bool:
    if parameter.kind is parameter.POSITIONAL_ONLY:
        raise TypeError(f"a model passes arguments by name, which '{parameter}' does not allow")
    return parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)


def _inner(function: Any) -> Any:
    """What is behind any partials and decorators."""
    function = inspect.unwrap(function)
    return _inner(function.func) if isinstance(function, partial) else function


def _source(function: Any) -> Any:
    """The function or class in which the parameters are written."""
    inner = _inner(function)
    is_object = not (inspect.isroutine(inner) or inspect.isclass(inner))
    return _inner(inner.__call__) if is_object else inner


def local_names(function: Callable[..., Any]) -> dict[str, Any]:
    """What the function's annotations may name in the classes and running functions that enclose it."""
    source = _source(function)
    path = getattr(source, "__qualname__", "")
    if "." not in path:
        return {}
    names: dict[str, Any] = {}
    with suppress(TypeError, ValueError):
        names |= inspect.getclosurevars(source).nonlocals
    frame: FrameType | None = sys._getframe()
    while frame:
        is_same_module = frame.f_globals is getattr(source, "__globals__", None)
        if is_same_module and path.startswith(f"{frame.f_code.co_qualname}."):
            names = dict(frame.f_locals) | names
        frame = frame.f_back
    if inspect.ismethod(source):
        owner = source.__self__ if inspect.isclass(source.__self__) else type(source.__self__)
        for base in owner.__mro__:
            if path.startswith(f"{base.__qualname__}."):
                # A method or a field named `date` or `list` is not what an annotation means.
                members = {k: v for k, v in vars(base).items() if not k.islower()}
                names |= {base.__name__: base} | members
    names |= {each.__name__: each for each in getattr(source, "__type_params__", ())}
    # The rest is let go, so that a tool does not keep its maker's variables alive.
    written = " ".join(get_annotations(source, format=Format.STRING).values())
    words = set(re.findall(r"\w+", written))
    return {key: value for key, value in names.items() if key in words or inspect.isclass(value)}


def _resolve(parameter: inspect.Parameter, names: dict[str, Any]) -> Any:
    annotation = parameter.annotation
    if annotation is parameter.empty:
        if parameter.name == "context":
            raise TypeError(
                "its 'context' needs a type: Context, or else the type that the model is to pass"
            )
        return annotation
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        # With locals of its own, typing does not reuse what the same quoted name meant in another module.
        return get_type_hints(holder, names, {}, include_extras=True)["it"]
    except NameError:
        # A Context's own parameters may be names that only a type checker imports.
        if _is_context(annotation):
            return Context
        for first, *rest in (path.split(".") for path in re.findall(r"[\w.]+", str(annotation))):
            if reduce(lambda at, key: getattr(at, key, None), rest, names.get(first)) is Context:
                return Context
        raise


def _is_context(annotation: Any) -> bool:
    return any((get_origin(each) or each) is Context for each in types_in(annotation))


def _docstring(function: Any) -> str:
    if isinstance(function, partial):
        return inspect.cleandoc(vars(function).get("__doc__") or "") or _docstring(function.func)
    if inspect.isroutine(function) or hasattr(function, "__wrapped__"):
        return inspect.getdoc(function) or ""
    own = inspect.cleandoc(function.__doc__ or "")
    if inspect.isclass(function):
        return own
    if own.startswith(f"{type(function).__name__}("):  # A dataclass makes this one up.
        own = ""
    call = inspect.getdoc(function.__call__)
    return "\n\n".join(text for text in (own, call) if text and text != type.__call__.__doc__)


def _split_docstring(text: str, names: Collection[str | None]) -> tuple[str, dict[str, str]]:
    """The text without its entries for these parameters, and what each of those says.

    Entries are cut out of the text as written, because the parser drops what it does not know.
    """
    notes = {}
    heading = re.search(_HEADING, text, re.MULTILINE)
    for described in docstring_parser.parse(text).params:
        if described.arg_name not in names or not described.description:
            continue
        notes[described.arg_name] = described.description
        name = re.escape(described.arg_name)
        start = rf"{name}(?: *\(.*\))? *(?::|$)|[:@]param (?:[^:\n]* )?{name}:"
        pattern = re.compile(rf"^( *)(?:{start}).*(?:\n+\1 +\S.*)*\n?", re.MULTILINE)
        entry = pattern.search(text, heading.end() if heading else 0)
        if entry and entry[0].split()[-1:] == described.description.split()[-1:]:
            text = text[: entry.start()] + text[entry.end() :]
            text = re.sub(rf"^[:@]type {name}:.*\n?", "", text, flags=re.MULTILINE)
    return _EMPTY_SECTION.sub("", text).strip(), notes
