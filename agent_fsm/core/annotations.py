"""Reading the application's signatures and types, whose annotations may name what only a type checker imports."""

import inspect
from annotationlib import Format, call_evaluate_function
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, Literal, TypeAliasType, get_args, get_origin


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """A name that is not defined stays in it as a ForwardRef."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def takes(function: Any, count: int) -> bool:
    """Whether something can be called with this many arguments."""
    try:
        signature_of(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def is_async(function: Any) -> bool:
    """Whether calling something gives a coroutine or an async generator."""
    inner = function.func if isinstance(function, partial) else function
    return any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (inner, type(inner).__call__)
    )


def unalias(kind: Any) -> Any:
    """What a name from a `type` statement stands for. Any other type comes back as it is."""
    alias = get_origin(kind) or kind
    if not isinstance(alias, TypeAliasType):
        return kind
    value: Any = call_evaluate_function(alias.evaluate_value, Format.FORWARDREF, owner=alias)
    given = dict(zip(alias.__type_params__, get_args(kind), strict=False))
    if given and (parameters := getattr(value, "__parameters__", ())):
        value = value[*(given.get(each, each) for each in parameters)]
    return unalias(value)


def types_in(kind: Any, aliases: tuple[object, ...] = ()) -> Iterator[Any]:
    """A type, and then those that it is made of. An alias that names itself is followed once."""
    alias = get_origin(kind) or kind
    if isinstance(alias, TypeAliasType):
        if alias in aliases:
            return
        kind, aliases = unalias(kind), (*aliases, alias)
    yield kind
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is not Literal:
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from types_in(argument, aliases)
