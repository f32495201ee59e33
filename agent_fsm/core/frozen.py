"""Frozen dataclasses that are quick to make, for the values that every step makes several of.

The stock `__init__` of a frozen dataclass calls `object.__setattr__` for each field. Ours takes a
third of the time: it moves the new object to a writable subclass, assigns the fields, and moves it
back. No other code ever sees it in between.
"""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, dataclass_transform

_INIT = """
def __init__(self, {parameters}):
    if _type(self) is _frozen:
        _set_class(self, _writable)
        {assignments}
        self.__class__ = _frozen
    else:  # An application's subclass has another layout.
        _set_each(self, locals())
"""
_WRITABLE = {"__slots__": (), "__setattr__": object.__setattr__, "__delattr__": object.__delattr__}


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen[T](cls: type[T]) -> type[T]:
    """`dataclass(frozen=True, slots=True)`, for a class with no `default_factory` or `__post_init__`."""
    made = dataclass(frozen=True, slots=True, init=False)(cls)
    made.__init__ = _make_init(made)  # type: ignore[method-assign]
    return made


def _make_init(cls: Any) -> Callable[..., None]:
    def parameters(kw_only: bool) -> list[str]:
        return [
            each.name if each.default is MISSING else f"{each.name}=_fields[{index}].default"
            for index, each in enumerate(fields(cls))
            if each.kw_only == kw_only
        ]

    def set_each(self: object, values: dict[str, object]) -> None:
        for each in fields(cls):
            object.__setattr__(self, each.name, values[each.name])

    by_name = parameters(kw_only=True)
    source = _INIT.format(
        parameters=", ".join(parameters(kw_only=False) + (["*", *by_name] if by_name else [])),
        assignments="; ".join(f"self.{each.name} = {each.name}" for each in fields(cls)),
    )
    scope: dict[str, Any] = {
        "_fields": fields(cls),
        "_frozen": cls,
        "_writable": type(cls.__name__, (cls,), _WRITABLE),
        "_set_class": vars(object)["__class__"].__set__,
        "_set_each": set_each,
        "_type": type,
    }
    exec(source, scope)
    init: Callable[..., None] = scope["__init__"]
    init.__qualname__ = f"{cls.__qualname__}.__init__"
    return init
