"""How a vector's columns are presented to the network: as angles, quaternions, classes or differences."""

from dataclasses import dataclass

import numpy as np

_FIRST, _SECOND = np.triu_indices(4)


@dataclass(frozen=True)
class Coding:
    """The columns of a flattened vector that need more than scaling.

    An encoded vector holds the ordinary columns, then the sine of each angle, then the cosine of each, then
    the 10 products of two components of each quaternion. None of these jumps when an angle wraps or a
    quaternion changes its sign.

    Attributes:
        angles: each angle's column and period.
        quaternions: the first column of each.
        two_valued: output columns that only ever get their lowest or their highest value.
        origins: for each relative column of an output: that column, an input field, and the field's column.
    """

    size: int
    angles: tuple[tuple[int, float], ...] = ()
    quaternions: tuple[int, ...] = ()
    two_valued: tuple[int, ...] = ()
    origins: tuple[tuple[int, str, int], ...] = ()

    @classmethod
    def from_json(cls, data: dict[str, list[object]]) -> "Coding":
        return cls(**{name: _tuples(value) for name, value in data.items()})  # type: ignore[arg-type]

    @property
    def has_rotations(self) -> bool:
        return bool(self.angles or self.quaternions)

    @property
    def angle_columns(self) -> list[int]:
        return [column for column, _ in self.angles]

    @property
    def quaternion_columns(self) -> list[int]:
        return [start + offset for start in self.quaternions for offset in range(4)]

    @property
    def ordinary(self) -> list[int]:
        return sorted(set(range(self.size)) - {*self.angle_columns, *self.quaternion_columns})

    @property
    def periods(self) -> np.ndarray:
        """The period of each column; 0 unless it is an angle."""
        periods = np.zeros(self.size)
        periods[self.angle_columns] = [period for _, period in self.angles]
        return periods

    @property
    def factors(self) -> tuple[list[int], list[int]]:
        """The two columns of each product of quaternion components."""
        starts = np.array(self.quaternions, int)[:, None]
        return (starts + _FIRST).ravel().tolist(), (starts + _SECOND).ravel().tolist()

    @property
    def sources(self) -> list[int]:
        """For each encoded column, a column that it is computed from."""
        return [*self.ordinary, *self.angle_columns, *self.angle_columns, *self.factors[0]]

    @property
    def origin_fields(self) -> list[str]:
        return list(dict.fromkeys(field for _, field, _ in self.origins))

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """Encode `[..., size]` values in the data's units."""
        radians = rows[..., self.angle_columns] * (2 * np.pi / self.periods[self.angle_columns])
        first, second = self.factors
        parts = (
            rows[..., self.ordinary],
            np.sin(radians),
            np.cos(radians),
            rows[..., first] * rows[..., second],
        )
        return np.concatenate(parts, axis=-1)


def _tuples(value: object) -> object:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) else value
