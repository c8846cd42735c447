"""What one program holds. It depends on shapes alone, so a result never depends on a timing."""

from typing import NamedTuple

_TILE = 1024  # votes' numbers that a program holds, if a sample has no more: eight for each of 128 threads
_MOST_VOTES = 4096  # numbers in one sample's votes from a child, padded. More spill out of the registers
_MOST_COLUMNS = 32
_MOST_SUMS = 2**15  # numbers in the gradient of a child's matrices, which stays in registers too


class Tile(NamedTuple):
    parents: int
    rows: int  # of a matrix
    columns: int
    repeats: int  # see `Layer.repeats`

    @property
    def padded(self) -> tuple[int, int, int]:
        """The parents, the repeats and the rows, each rounded up to a power of two."""
        parents, repeats, rows = (1 << (size - 1).bit_length() for size in (self.parents, self.repeats, self.rows))
        return parents, repeats, rows

    @property
    def size(self) -> int:
        parents, repeats, rows = self.padded
        return parents * repeats * rows

    @property
    def samples(self) -> int:
        return max(1, min(16, _TILE // self.size))

    @property
    def warps(self) -> int:
        return 4 if self.size <= _TILE and self.size * self.columns <= 8 * _TILE else 8

    @property
    def fits(self) -> bool:
        return self.size <= _MOST_VOTES and self.columns <= _MOST_COLUMNS and self.size * self.columns <= _MOST_SUMS
