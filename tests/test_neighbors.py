import numpy as np

from byheart import neighbors


def test_neighbours_equal_a_slow_search_with_ties_by_row(monkeypatch):
    monkeypatch.setattr(neighbors, "_BLOCK_DISTANCES", 200)
    points = 10_000 + np.random.default_rng(0).integers(4, size=(70, 3)).astype(np.float32)
    keys, queries = points[:50], points[50:]
    expected = [sorted(range(50), key=lambda row: ((keys[row] - query) ** 2).sum())[:7] for query in queries]
    assert neighbors.nearest(keys, queries, 7).tolist() == expected


def test_fewer_keys_than_neighbours_gives_them_all():
    assert neighbors.nearest(np.array([[2.0], [0.0]]), np.array([[0.5]]), 4).tolist() == [[1, 0]]
