"""The problems that every back end solves, chosen so that no block size divides them."""

from dataclasses import replace

import jax
import numpy as np

from easydel.kernels import linear_cross_entropy
from tests.kernels.compare import Case


def total(*arrays, **options):
    return linear_cross_entropy(*arrays, **options)[0]


def segments(*rows):
    """Rows of (id, length) runs."""
    return np.stack([np.repeat(*zip(*row, strict=True)) for row in rows]).astype(np.int32)


def attention_case(batch, queries, keys, heads, kv_heads, dim=8, value_dim=8, *, bias=None, sinks=False, **options):
    shapes = {
        "q": (batch, queries, heads, dim),
        "k": (batch, keys, kv_heads, dim),
        "v": (batch, keys, kv_heads, value_dim),
    }
    shapes |= ({"bias": bias} if bias else {}) | ({"sinks": (heads,)} if sinks else {})
    return Case(shapes, (batch, queries, heads, value_dim), options)


def loss_case(shape, width, vocabulary, ignored=0.3, **options):
    rng = np.random.default_rng(1)
    labels = rng.integers(0, vocabulary, shape, np.int32)
    labels.flat[[0, -1]] = 0, vocabulary - 1
    labels[rng.random(shape) < ignored] = -100
    return Case({"hidden": (*shape, width), "weight": (vocabulary, width)}, shape, {"labels": labels, **options})


def grouped_case(rows, k, n, sizes, **options):
    def spoil_spare_rows(arrays):
        arrays["x"][sum(sizes) :] = np.nan
        return arrays

    shapes = {"x": (rows, k), "weights": (len(sizes), k, n)}
    return Case(shapes, (rows, n), {"group_sizes": np.int32(sizes), **options}, spoil_spare_rows)


# Left and right padding, a document that returns after another, and a row that is all padding.
PACKED = segments([(0, 9), (1, 90), (2, 30), (1, 10), (0, 11)], [(0, 150)])

ATTENTION = {
    "packed": attention_case(2, 150, 150, 4, 2, segment_ids=PACKED),
    "window_cap_sinks": attention_case(1, 270, 270, 2, 1, window=40, softcap=2.0, sinks=True, scale=0.5),
    "cross_with_bias": attention_case(
        2, 131, 150, 2, 2, 12, 20, bias=(2, 131, 150), causal=False, kv_segment_ids=PACKED
    ),
    "window_by_layer_and_widest_heads": attention_case(
        1, 150, 150, 2, 1, 512, 512, segment_ids=PACKED[:1], window=np.int32(40), softcap=3.0, sinks=True
    ),
    "one_token_and_a_cache": attention_case(
        2, 1, 150, 4, 2, q_offset=np.int32(120), window=np.int32(115), kv_segment_ids=PACKED
    ),
}
MORE_ATTENTION = {
    "causal": attention_case(2, 600, 600, 2, 1, 64, 64),
    "one_token": attention_case(1, 1, 1, 2, 1, sinks=True),
    "two_sided_window": attention_case(1, 300, 300, 2, 2, causal=False, window=50),
    "bidirectional": attention_case(1, 130, 130, 3, 1, causal=False),
    "largest_window": attention_case(1, 130, 130, 1, 1, window=np.int32(2**31 - 1)),
    "prefill": attention_case(1, 140, 700, 2, 1, q_offset=0),
    "continuation": attention_case(1, 140, 700, 2, 1, window=200),
    "more_queries_than_keys": attention_case(1, 300, 20, 2, 1),
    "bias_by_key": attention_case(2, 150, 150, 2, 1, bias=(2, 1, 1, 150), softcap=30.0, segment_ids=PACKED, sinks=True),
    "wide_heads": attention_case(1, 70, 70, 2, 1, 192, 128),
}

LOSS = {
    "ragged": loss_case((2, 21), 24, 4099, softcap=8.0, chunk_size=16),
    "one_token": loss_case((1,), 8, 257, ignored=0),
    "all_ignored": loss_case((3, 2, 5), 8, 11, ignored=1),
}
MORE_LOSS = {
    "many_blocks": loss_case((1, 1100), 1280, 700, softcap=30.0, chunk_size=1024),
    # Logits past 88 overflow exp. Whole numbers keep the product exact, whose rounding alone would reach 1e-5.
    "large_logits": replace(loss_case((40,), 1024, 2048), edit=lambda arrays: jax.tree.map(np.round, arrays)),
}

GROUPED = {
    "uneven": grouped_case(150, 24, 20, [0, 131, 1, 0, 11]),
    "wide": grouped_case(150, 48, 144, [0, 97, 1, 0, 43]),
    "one_row": grouped_case(1, 8, 8, [0, 1, 0]),
    "no_rows_assigned": grouped_case(9, 8, 8, [0, 0]),
}

NORM = {
    "wide": Case({"x": (2, 5, 200), "weight": (200,)}, (2, 5, 200), {"eps": 0.1, "offset": 1.0}),
    "many_rows": Case({"x": (300, 8), "weight": (8,)}, (300, 8)),
    "one_row": Case({"x": (7,), "weight": (7,)}, (7,)),
}
