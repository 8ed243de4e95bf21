"""Connected components by union-find. SciPy's is no faster here, and takes 0.2 s to import."""

from collections.abc import Hashable, Iterable, Sequence


def find_components(keys: Sequence[Iterable[Hashable]]) -> list[int]:
    """For each row, the first row that it is joined to through any chain of shared keys."""
    parent = list(range(len(keys)))

    def find_root(row: int) -> int:
        while parent[row] != row:
            parent[row] = parent[parent[row]]
            row = parent[row]
        return row

    first: dict[Hashable, int] = {}
    for row, row_keys in enumerate(keys):
        for key in row_keys:
            a, b = find_root(row), find_root(first.setdefault(key, row))
            parent[max(a, b)] = min(a, b)
    return [find_root(row) for row in range(len(keys))]
