"""`grouped` collects items by a key, in the order in which the keys first come. `as_items` makes a
list of one item or several."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set, ValuesView
from typing import Any, TypeVar, cast

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def as_items(given: object) -> list[Any]:
    """Returns the items of a list, or the one item that was given in its place. A dict, a spec or
    a `torch.nn.Sequential` can be iterated over, and is one item all the same."""
    if isinstance(given, str | bytes):
        return [given]
    is_list = isinstance(given, Sequence | Set | Iterator | ValuesView)
    # An array or a pandas Series has one dimension, and a DataFrame has two.
    return (
        list(cast(Iterable[Any], given)) if is_list or getattr(given, "ndim", 0) == 1 else [given]
    )
