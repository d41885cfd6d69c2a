import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easydel.kernels import attention
from easydel.kernels._arrays import UNLIMITED
from easydel.kernels._attention.problem import Mask, live_span
from tests.kernels import oracle
from tests.kernels.cases import ATTENTION, MORE_ATTENTION, PACKED, attention_case, segments
from tests.kernels.compare import assert_as_good_as_plain, assert_exact, on, over, temporary_bytes

everywhere = on("vanilla", "blockwise", "pallas", "our_pallas", "triton")
plain = partial(attention, mechanism="vanilla")


@everywhere
@over(ATTENTION, slow=MORE_ATTENTION)
def test_float32(back_end, case):
    if "bias" in case.shapes and back_end.get("platform") == "pallas":
        with pytest.raises(ValueError, match="attention takes no bias"):
            case.run(partial(attention, **back_end))
    else:
        assert_exact(case, partial(attention, **back_end), oracle.attention)


@on("accelerator")
def test_blockwise_with_the_tiles_of_an_accelerator(back_end):
    ids = segments([(1, 300), (2, 230)], [(0, 20), (1, 510)])
    case = attention_case(2, 530, 530, 2, 1, bias=(2, 1, 1, 530), sinks=True, segment_ids=ids)
    assert_exact(case, partial(attention, **back_end, mechanism="blockwise"), oracle.attention)


@on("blockwise", "pallas", "our_pallas", "triton")
@over({"packed": ATTENTION["packed"]}, slow={name: MORE_ATTENTION[name] for name in ("causal", "wide_heads")})
def test_bfloat16(back_end, case):
    assert_as_good_as_plain(case, partial(attention, **back_end), plain, oracle.attention)


@on("blockwise", "pallas", "our_pallas")
def test_the_scale_is_not_rounded_to_bfloat16(back_end):
    """The score ties with the sink, so the value has half the weight. With 1/61 rounded it would have 0.44."""
    q, k, v = (jnp.zeros((1, 1, 1, 16), jnp.bfloat16).at[..., 0].set(x) for x in (61, 64, 1))
    out = attention(q, k, v, scale=1 / 61, sinks=jnp.array([64.0]), **back_end)
    assert out[0, 0, 0, 0] == 0.5


@on("cudnn")
@over({"packed": ATTENTION["packed"], "window": attention_case(1, 150, 150, 2, 1, window=3)})
def test_cudnn(back_end, case):
    assert_as_good_as_plain(case, partial(attention, **back_end), plain, oracle.attention)


@everywhere
def test_documents_are_sealed_and_padding_is_zero(back_end):
    arrays, _ = ATTENTION["packed"].draw()
    changed = {name: np.where((PACKED == 2)[..., None, None], x, -3 * x) for name, x in arrays.items()}
    run = jax.jit(partial(attention, segment_ids=PACKED, **back_end))
    before, after = np.asarray(run(**arrays)), np.asarray(run(**changed))
    np.testing.assert_array_equal(before[PACKED == 2], after[PACKED == 2])
    assert before[PACKED == 2].all() and (before != after)[PACKED == 1].all()
    assert not before[PACKED == 0].any()


@on("blockwise", "our_pallas", "triton")
def test_a_masked_block_is_never_read(back_end):
    ids = segments([(1, 256), (2, 256), (0, 256)])
    arrays, _ = attention_case(1, 768, 768, 1, 1).draw()
    arrays["v"][ids != 2] = np.nan
    with jax.default_device(jax.devices("cpu")[0] if "mechanism" in back_end else None):
        out = jax.jit(partial(attention, segment_ids=ids, **back_end))(**arrays)
    assert np.isnan(out[:, :256]).all() and np.isfinite(out[:, 256:]).all()


@pytest.mark.parametrize(
    ("ids", "window", "spans"),
    [
        ([1] * 8, UNLIMITED, [(0, 1), (0, 2), (0, 3), (0, 4)]),
        ([1] * 8, 3, [(0, 1), (0, 2), (1, 3), (2, 4)]),
        ([1, 1, 1, 2, 2, 2, 3, 0], UNLIMITED, [(0, 1), (0, 2), (1, 3), (3, 4)]),
    ],
)
def test_each_block_of_queries_visits_only_the_keys_it_can_see(ids, window, spans):
    found = jax.jit(lambda ids: live_span(Mask(ids, ids, 0, window, True).live_blocks(ids, ids, 2, 2)[0]))(
        np.int32([ids])
    )
    assert list(zip(*found, strict=True)) == spans


@on("blockwise", "triton")
def test_saving_attn_context_spares_the_second_forward_pass(back_end):
    def launches(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        layer = jax.checkpoint(lambda x: attention(x, x, x, **back_end).sum(), policy=policy)
        program = str(jax.make_jaxpr(jax.grad(layer))(np.ones((1, 256, 1, 8), np.float32)))
        return len(re.findall(r"= (while|pure_callback|triton_kernel_call)\[", program))

    assert launches("attn_context") == launches() - 1


def test_memory_is_linear_in_length():
    def temporaries(length):
        q, kv = (jax.ShapeDtypeStruct((1, length, heads, 64), jnp.float32) for heads in (8, 2))
        gradients = jax.value_and_grad(lambda q, k, v, ids: attention(q, k, v, segment_ids=ids).sum(), (0, 1, 2))
        return temporary_bytes(gradients, q, kv, kv, jax.ShapeDtypeStruct((1, length), jnp.int32))

    assert temporaries(8192) <= 2.5 * temporaries(4096)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones((4, 6, 8))}, r"\[batch, length, heads, dim\]"),
        ({"q": np.ones((1, 4, 6, 4))}, "agree in batch and dim"),
        ({"q": np.ones((1, 4, 3, 8))}, "3 query heads must be a multiple of the 2"),
        ({"q": np.ones((1, 4, 6, 8), int)}, "floating-point"),
        ({"segment_ids": np.ones((1, 3))}, r"segment_ids must be \[batch, length\]"),
        ({"segment_ids": np.ones((1, 4))}, "needs kv_segment_ids"),
        ({"window": 0}, "at least 1"),
        ({"q_offset": np.zeros(1, int)}, "q_offset must be a scalar"),
        ({"softcap": 0.0}, "softcap must be positive"),
        ({"bias": np.ones((4, 4))}, "doesn't broadcast"),
        ({"bias": np.ones((4, 5), bool)}, "Mask with segment_ids"),
        ({"sinks": np.ones(2)}, "each of the 6 heads"),
    ],
)
def test_bad_arguments(change, message):
    kv = np.ones((1, 5, 2, 8))
    with pytest.raises(ValueError, match=message):
        attention(**{"q": np.ones((1, 4, 6, 8)), "k": kv, "v": kv} | change)
