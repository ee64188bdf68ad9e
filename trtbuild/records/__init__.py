"""Defines the plain data that stages pass on and manifests store. It imports no heavy library."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

T = TypeVar("T")


class Record(BaseModel):
    """The base of all records. It ignores unknown fields, so old releases can read newer files."""

    # Defaults are validated, so that a record hashes the same before and after it is stored.
    model_config = ConfigDict(frozen=True, validate_default=True)


def with_texts_changed(value: T, change: Callable[[str], str], skip: Collection[str] = ()) -> T:
    """Apply `change` to every string value in a record, outside the fields named in `skip`."""

    def changed(item: Any) -> Any:
        if type(item) is str:
            return change(item)
        if isinstance(item, Record):
            return item.model_copy(update={n: changed(each) for n, each in item if n not in skip})
        if isinstance(item, dict):
            return {name: changed(each) for name, each in item.items()}
        return tuple(map(changed, item)) if type(item) is tuple else item

    result: T = changed(value)
    return result
