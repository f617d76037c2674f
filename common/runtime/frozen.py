"""`@frozen` makes a data class that is compared and hashed by value, and never changed.

`@dataclass(frozen=True)` compiles six methods for each class, which for all of the agent's took a fifth of its start.
It also fills each new object through `object.__setattr__`, at twice the cost. Here only `__init__` is compiled, and it
is mypy that refuses an assignment to a field.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from typing import Any, TypeVar, cast, dataclass_transform, overload

T = TypeVar("T")


@overload
def frozen(cls: type[T], /) -> type[T]: ...
@overload
def frozen(*, kw_only: bool) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: Any = None, /, *, kw_only: bool = False) -> Any:
    if cls is None:
        return partial(frozen, kw_only=kw_only)
    cls.__doc__ = cls.__doc__ or cls.__name__  # Without one, `dataclass` would write out the whole signature.
    needs_dict = any(isinstance(each, cached_property) for each in vars(cls).values())
    cls = dataclass(cls, slots=not needs_dict, kw_only=kw_only, eq=False, repr=False)
    cls._values = attrgetter("__class__", *(each.name for each in fields(cls) if each.compare))
    cls.__eq__, cls.__hash__, cls.__repr__ = _equals, _hash, _describe
    return cls


def shared(value: T) -> T:
    """An equal value that was seen lately, or else this one. A node's thousands of records repeat most of their values.

    `sys.intern` takes only strings, and on Python 3.12 it keeps each for good.
    """
    return cast(T, _recent(value))


@lru_cache(maxsize=256, typed=True)
def _recent(value: object) -> object:
    return value


def _equals(self: Any, other: Any) -> Any:
    if other.__class__ is not self.__class__:
        return NotImplemented
    return self is other or self._values(self) == self._values(other)


def _hash(self: Any) -> int:
    return hash(self._values(self))


def _describe(self: Any) -> str:
    values = ", ".join(f"{each.name}={getattr(self, each.name)!r}" for each in fields(self))
    return f"{type(self).__qualname__}({values})"
