"""The base class of recommenders, strategies and modes, and how they declare capabilities."""

from collections.abc import Callable, Collection
from copy import copy
from typing import Any, Self

import mesa
import numpy as np

from reticent.core.errors import InputError
from reticent.core.ratings import Floats
from reticent.scenarios.components import Registry, get_label, get_name, resolve_component


class Component:
    """A replaceable part of the game: a subclass, or a wrapper around a plain function.

    Attributes
    ----------
    label
        The display name. If empty, the class's or function's name split into words.
    used_settings
        The component-specific keys that it reads, such as `("server.penalty",)`. A run reports
        those that are set and not listed. None means that it may read any key.
    supports_ratings, supports_implicit_feedback
        The feedback types on which it is defined. A scenario on any other is refused.
    settings
        The scenario's table that names the component.
    """

    label = ""
    used_settings: Collection[str] | None = None
    supports_ratings = True
    supports_implicit_feedback = True
    settings: Any
    _function: Any = None

    @classmethod
    def from_setting(cls, value: Any, built_ins: Registry, settings: Any) -> Self:
        """Create an instance for one game from a name, a subclass, an instance or a function."""
        target = resolve_component(value, built_ins)
        if isinstance(target, type) and not issubclass(target, mesa.Agent):
            target = target()
        if isinstance(target, cls):
            component = copy(target)
        elif callable(target) and not isinstance(target, Component | type):
            component = cls()
            component._function = target
            vars(component).update(getattr(target, "_capabilities", {}))
        else:
            raise InputError(
                f"{get_name(value)} should be a function, or a subclass of reticent.{cls.__name__}."
            )
        component.settings = settings
        component.label = component.label or get_label(value)
        return component

    def __call__(self, *arguments: Any) -> Any:
        if self._function is None:
            raise InputError(f"{type(self).__name__} must define __call__.")
        return self._function(*arguments)


def with_capabilities[Function](**capabilities: Any) -> Callable[[Function], Function]:
    """Return a decorator that gives a function the attributes that a subclass would declare."""

    def decorate_function(function: Function) -> Function:
        vars(function).update(capabilities, _capabilities=capabilities)
        return function

    return decorate_function


def require_finite(values: Any, count: int, source: str, element: str) -> Floats:
    """Return a float copy of the `count` finite values, one per `element`, that `source` gave."""
    try:
        array = np.array(values, dtype=float)
    except TypeError, ValueError:
        array = np.empty(())
    if array.shape != (count,) or not np.isfinite(array).all():
        raise InputError(f"{source} must return {count:,} finite numbers, one for each {element}.")
    return array
