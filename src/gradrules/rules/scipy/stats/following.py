"""Running SciPy's own code from inside a rule."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from gradrules.core import builtin
from gradrules.core.levels import Box
from gradrules.core.operands import as_array
from gradrules.core.values import Function
from gradrules.overdubbing.overdubbed import Overdubbed

# SciPy's own distributions, whose methods depend on nothing but their arguments. Freezing copies a
# distribution, and one class may serve several supports. levy_stable has settings.
_NAMES = {
    (type(dist), dist.a, dist.b): name
    for name, dist in vars(stats).items()
    if isinstance(dist, (stats.rv_continuous, stats.rv_discrete)) and name != "levy_stable"
}
FAMILIES: dict[str, Any] = {name: vars(stats)[name] for name in _NAMES.values()}
_CLASSES = set(map(type, FAMILIES.values()))


def family_of(dist: Any) -> str | None:
    """The name of one of SciPy's own distributions. None for any other, such as a subclass."""
    if type(dist) not in _CLASSES or isinstance(dist.a, Box) or isinstance(dist.b, Box):
        return None
    return _NAMES.get((type(dist), dist.a, dist.b))


def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The call as overdubbed code makes it."""
    return Overdubbed(function)(*args, **kwargs)


def call_hook(dist: Any, hook: str, /, *args: Any) -> Any:
    """Call one of the private methods that define a distribution, such as `_pdf`."""
    if family_of(dist) and not any(isinstance(arg, Box) for arg in args):
        return getattr(dist, hook)(*args)
    return call(getattr(dist, hook), *args)


def _where_needed(condition: Any, formula: Function, args: Sequence[Any]) -> Any:
    if not isinstance(condition, Box) and not np.any(condition):
        return np.zeros((), np.result_type(*[arg.dtype for arg in args]))
    with np.errstate(all="ignore"):  # it also meets the elements that it is not meant for
        return call(formula, *args)


def _selection(condition: Any, args: Sequence[Any], f: Function, g: Any, fill: Any) -> Any:
    """SciPy indexes with the condition, so `prepare` would trace again whenever that changed."""
    args = [as_array(arg) for arg in args]
    shape = np.broadcast_shapes(*map(np.shape, (condition, *args)))
    args = args if shape else [np.reshape(arg, 1) for arg in args]  # a formula may index them
    other = fill if g is None else _where_needed(np.logical_not(condition), g, args)
    chosen = np.where(condition, _where_needed(condition, f, args), other)
    if not shape:
        return np.reshape(chosen, ())
    return chosen if chosen.shape == shape else np.copy(np.broadcast_to(chosen, shape))


def _private(name: str) -> Callable[[Function], Function]:
    """Declare a composite for a helper of the distributions, wherever this version keeps it."""
    module = "scipy.stats._continuous_distns"
    found = builtin.optional(module, name) or getattr(builtin.optional(module, "xpx"), name, None)
    return builtin.composite(found, hides_boxes=True)  # a formula's closure may hold some


@_private("apply_where")
def _apply_where(
    cond: Any, args: Any, f1: Any, f2: Any = None, /, *, fill_value: Any = None, xp: Any = None
) -> Any:
    return _selection(cond, args if isinstance(args, tuple) else (args,), f1, f2, fill_value)


@_private("_lazywhere")
def _lazywhere(cond: Any, arrays: Any, f: Any, fillvalue: Any = None, f2: Any = None) -> Any:
    return _selection(cond, arrays, f, f2, fillvalue)


@_private("_lazyselect")
def _lazyselect(condlist: Any, choicelist: Any, arrays: Any, default: Any = 0) -> Any:
    for condition, formula in zip(condlist, choicelist, strict=True):  # the last one wins
        default = _selection(condition, arrays, formula, None, default)
    return default
