"""Runs a loader's `load`, `format` and `augment` on one episode, and checks the results."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from streamtrain.data.columns import ArrayColumn, Column, LazyEpisode
from streamtrain.data.defaults import role
from streamtrain.data.fields import FieldSpec, Spec
from streamtrain.data.limits import MAX_STEPS
from streamtrain.data.loader import EpisodeLoader, inner_loaders, is_built_in, overrides
from streamtrain.data.seeding import generators_seeded
from streamtrain.errors import DataError, EpisodeError, StreamtrainError, listing, own_traceback
from streamtrain.storage.faults import check_system_fault, retried
from streamtrain.storage.versions import note_file

Columns = dict[str, Column]
Description = tuple[Spec, dict[str, EpisodeError]]


def formatted(loader: EpisodeLoader, key: str) -> Mapping[str, Any]:
    """Load and format an episode. Each field is a value, or a column that is still unread."""
    formats = overrides(loader, "format")
    episode = _checked(loader.load(key), "load", formats)
    return _unwrapped(_checked(loader.format(_mutable_copy(episode)), "format") if formats else episode)


def tracked(loader: EpisodeLoader, key: str) -> Mapping[str, Any]:
    """Like `formatted`, but first record the files that the loader lists for the episode."""
    for path in loader.list_files(key):
        note_file(path)
    return formatted(loader, key)


def open_episode(
    loader: EpisodeLoader,
    key: str,
    fields: Sequence[str] | None,
    rng: np.random.Generator | None,
    entries: Mapping[str, Any] | None = None,
) -> Columns:
    """Load and format an episode, unless `entries` holds it already, and augment it if `rng` is given."""
    entries = formatted(loader, key) if entries is None else entries
    if rng is not None and overrides(loader, "augment"):
        entries = augmented(loader, entries, rng)
    return columns_of(entries, fields)


def augmented(
    loader: EpisodeLoader, entries: Mapping[str, Any], rng: np.random.Generator
) -> Mapping[str, Any]:
    episode = _mutable_copy(dict(entries))
    if any(isinstance(value, Column) for value in episode.values()):
        episode = LazyEpisode(episode)
    with generators_seeded(loader, rng):
        return _unwrapped(_checked(loader.augment(episode, rng), "augment"))


def columns_of(entries: Mapping[str, Any], fields: Sequence[str] | None) -> Columns:
    """Turn the named fields of a formatted episode, or all of them, into columns of equal length."""
    if fields is None or not all(name in entries for name in fields):
        entries = dict(flattened(entries))
    if fields is not None:
        missing = [name for name in fields if name not in entries]
        if missing:
            raise StreamtrainError(f"it has no field {listing(missing)}. Its fields: {listing(entries)}")
    return _aligned(entries, list(entries) if fields is None else fields)


def each_column(
    loader: EpisodeLoader, key: str, fields: Container[str] | None
) -> Iterator[tuple[str, Column | EpisodeError]]:
    """Yield each field's column or its error, so that one bad field hides no other. Lengths may differ."""
    for name, value in flattened(retried(formatted)(loader, key)):
        if fields is None or name in fields:
            try:
                column = as_column(name, value)
                retried(spec_of)({name: column})
            except Exception as error:
                yield name, as_episode_error(loader, key, error)
            else:
                yield name, column


def describe_episode(loader: EpisodeLoader, key: str, fields: Container[str] | None) -> Description:
    """The spec of an episode's readable fields, and the error of each unreadable field."""
    found = dict(each_column(loader, key, fields))
    if not found and fields is None:
        raise StreamtrainError("it is empty")
    spec = spec_of({name: column for name, column in found.items() if isinstance(column, Column)})
    return spec, {name: error for name, error in found.items() if isinstance(error, EpisodeError)}


def reference_field(lengths: Mapping[str, int]) -> str:
    """The field that defines the episode's length: the action, or else one with the most common length."""
    counts = list(lengths.values())
    return max(lengths, key=lambda name: (role(name) == "action", counts.count(lengths[name])))


def length_of(columns: Columns) -> int:
    return next(iter(columns.values())).shape[0]


def spec_of(columns: Columns) -> Spec:
    return {name: FieldSpec(column.shape[1:], column.dtype) for name, column in columns.items()}


def check_against(columns: Columns, spec: Spec) -> None:
    """Reject an episode whose shapes or dtypes do not match `spec`, since it could not share a batch."""
    for name, column in columns.items():
        expected = spec[name]
        if column.shape[1:] != expected.shape or not _dtype_fits(column.dtype, expected.dtype):
            found = FieldSpec(column.shape[1:], column.dtype)
            raise StreamtrainError(f"field {name!r} is {found} here, but {expected} in the first episode")


def as_episode_error(loader: EpisodeLoader, key: str, error: Exception) -> EpisodeError:
    """Wrap `error` as the `EpisodeError` of `key`, with the traceback as text so that it can be pickled.

    If the cause is a server or the limit on open files, no episode is to blame, and that is raised instead.
    """
    check_system_fault(error)
    if isinstance(error, EpisodeError):
        return error
    if isinstance(error, StreamtrainError):
        advice = next((f". {own}" for it in inner_loaders(loader) if (own := getattr(it, "_advice", ""))), "")
        wrapped = EpisodeError(key, str(error).removesuffix("." * bool(advice)) + advice)
        if isinstance(error, DataError):
            wrapped._kind = error.kind
        return wrapped
    summary = f"{type(error).__name__}: {error}"
    trace = own_traceback(error)
    if not is_built_in(loader):
        return EpisodeError(key, f"{summary}\n\n{trace}")
    # With a built-in loader the file is at fault, so the traceback stays out of the message.
    wrapped = EpisodeError(key, f"cannot be read ({summary})")
    wrapped.add_note(trace)
    return wrapped


def _unwrapped(episode: Mapping[str, Any]) -> Mapping[str, Any]:
    return episode.entries if isinstance(episode, LazyEpisode) else episode


def _dtype_fits(found: np.dtype, expected: np.dtype) -> bool:
    if found == expected or found.kind == expected.kind == "f":
        return True
    return found.kind not in "biuf" if expected.kind not in "biuf" else np.can_cast(found, expected)


def _checked(episode: Any, method: str, any_type: bool = False) -> Any:
    if not any_type and not isinstance(episode, Mapping):
        raise StreamtrainError(f"{method}() must return a dict of arrays, not {type(episode).__name__}")
    return episode


def _mutable_copy(value: Any) -> Any:
    """Copy an episode so that `format` and `augment` can change it in place, even if the loader keeps it."""
    if isinstance(value, LazyEpisode):
        return LazyEpisode(_mutable_copy(value.entries))
    if isinstance(value, dict):
        return {name: _mutable_copy(item) for name, item in value.items()}
    return np.array(value) if isinstance(value, np.ndarray) else value


def flattened(entries: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in entries.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def as_column(name: str, value: Any) -> Column:
    if isinstance(value, Column):
        return value
    try:
        return ArrayColumn(np.asarray(value))
    except ValueError:
        raise StreamtrainError(f"the steps of field {name!r} differ in shape") from None


def _aligned(entries: Mapping[str, Any], names: Sequence[str]) -> Columns:
    """Make columns of equal length. A single value, such as an instruction, is repeated on every row."""
    columns = {name: as_column(name, entries[name]) for name in names}
    counts = {column.shape[:1] for column in columns.values()}
    if len(counts) == 1 and (0,) < counts.pop() <= (MAX_STEPS,):  # fast path for the common case
        return columns
    lengths = {name: column.shape[0] for name, column in columns.items() if column.shape}
    if not lengths:
        others = (as_column(name, value) for name, value in flattened(entries))
        lengths = {"": next((column.shape[0] for column in others if column.shape), 0)}
    length = max(lengths.values())
    if min(lengths.values()) != length:
        raise StreamtrainError(_mismatch_message(lengths))
    if length == 0:
        raise StreamtrainError("it is empty")
    if length > MAX_STEPS:
        raise StreamtrainError(f"it claims {length:,} steps, above the limit of {MAX_STEPS:,}")
    for name, column in columns.items():
        if isinstance(column, ArrayColumn) and not column.shape:
            columns[name] = ArrayColumn(np.broadcast_to(column.array, (length,)))
    return columns


def _mismatch_message(lengths: dict[str, int]) -> str:
    reference = reference_field(lengths)
    odd = {name: rows for name, rows in lengths.items() if rows != lengths[reference]}
    found = listing(f"{name!r} has {rows} rows" for name, rows in odd.items())
    message = f"field {found}, but {reference!r} has {lengths[reference]}. Every field needs one row per step"
    if set(odd.values()) == {lengths[reference] + 1}:
        message += "; if the extra row is the final observation, drop it in load()"
    return message
