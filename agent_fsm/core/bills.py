"""What model calls cost, kept in a form that needs no price list until someone asks for the total."""

from typing import Annotated, Any, Final, Literal, cast

lazy from pydantic_core import core_schema

from agent_fsm.core import price_list
from agent_fsm.core.price_list import Calls

UNKNOWN: Final = "unknown"

Lines = tuple[float | Calls, ...]
Flat = float | Literal["unknown"] | Lines
"""US dollars, or a list of dollars and of calls that have yet to be looked up."""


class _Sum:
    """Two bills. Adding takes constant time, and a total is worked out once."""

    __slots__ = ("parts",)

    def __init__(self, left: Bill, right: Bill) -> None:
        self.parts: tuple[Bill, ...] = (left, right)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as `dataclasses.asdict` makes, is plain data and has no depth."""
        flat = flatten(self)
        return type(flat), (flat,)


Bill = Flat | _Sum


class _StoredFlat:
    def __get_pydantic_core_schema__(self, _: object, handler: Any) -> dict[str, Any]:
        schema: dict[str, Any] = handler.generate_schema(Flat)
        return schema | {"serialization": core_schema.plain_serializer_function_ser_schema(flatten)}


StoredBill = Annotated[Bill, _StoredFlat()]


def add(left: Bill, right: Bill) -> Bill:
    left, right = _settled(left), _settled(right)
    if isinstance(left, str) or isinstance(right, str):
        return UNKNOWN
    if isinstance(left, float) and isinstance(right, float):
        return left + right
    return _Sum(left, right) if left and right else left or right


def needs_price_list(bill: Bill) -> bool:
    return isinstance(_settled(bill), tuple | _Sum)


def total(bill: Bill) -> float | None:
    flat = flatten(bill)
    dollars = _look_up(flat) if isinstance(flat, tuple) else flat
    if isinstance(bill, _Sum):
        bill.parts = (dollars,)
    # Without rounding, ten calls of $0.10 would not reach a limit of $1.
    return None if isinstance(dollars, str) else round(dollars, 12)


def _look_up(lines: Lines) -> float | Literal["unknown"]:
    costs = [price_list.cost(line) if isinstance(line, Calls) else line for line in lines]
    return UNKNOWN if None in costs else sum(filter(None, costs), 0.0)


def flatten(bill: Bill) -> Flat:
    """The same bill, with one line for each list price that it needs."""
    if not isinstance(bill, _Sum):
        return bill
    dollars = 0.0
    by_rate: dict[object, Calls] = {}
    parts: list[Bill | Calls] = [bill]
    while parts:
        part = parts.pop()
        if isinstance(part, _Sum):
            parts += part.parts
        elif isinstance(part, Calls):
            rate = part.rate
            by_rate[rate] = by_rate[rate].plus(part) if rate in by_rate else part
        elif isinstance(part, tuple):
            parts += cast(Lines, part)
        elif isinstance(part, str):
            return UNKNOWN
        else:
            dollars += part
    return (dollars, *by_rate.values()) if by_rate else dollars


def _settled(bill: Bill) -> Bill:
    parts = bill.parts if isinstance(bill, _Sum) else ()
    return parts[0] if len(parts) == 1 else bill


def in_dollars(amount: float) -> str:
    """To the cent from $1 up, and below that to three significant digits."""
    if amount >= 1 or amount == 0:
        return f"${amount:,.2f}"
    whole, _, fraction = f"{float(f'{amount:.3g}'):.12f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"
