"""The float64 oracle that the kernel suite trusts, checked against PyTorch's operators and its autograd."""

import numpy as np
import torch
import torch.nn.functional as F

from tests.kernels import oracle
from tests.kernels.cases import LOSS, NORM, attention_case, segments


def assert_agrees(case, expected, function):
    arrays, d_out = case.draw()
    tensors = {name: torch.tensor(x, dtype=torch.float64, requires_grad=True) for name, x in arrays.items()}
    out = function(**tensors)
    out.backward(torch.tensor(d_out, dtype=torch.float64))
    found = {"value": out.detach(), **{name: x.grad for name, x in tensors.items()}}
    for name, value in case.expect(expected).items():
        np.testing.assert_allclose(value, found[name], rtol=0, atol=1e-11, err_msg=name)


def test_attention():
    ids = segments([(1, 7), (2, 13)])
    case = attention_case(1, 20, 20, 4, 2, bias=(4, 20, 20), sinks=True, segment_ids=ids, window=5)
    visible = torch.ones(20, 20).tril().triu(-4).bool() & torch.tensor(ids == ids.T)

    def sdpa(q, k, v, bias, sinks):
        # The sinks are the scores of one more key, whose key and value are zero.
        k, v = (F.pad(x.transpose(1, 2), (0, 0, 0, 1)) for x in (k, v))
        mask = torch.cat([bias.masked_fill(~visible, -torch.inf), sinks[:, None, None].expand(4, 20, 1)], -1)
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, enable_gqa=True).transpose(1, 2)

    assert_agrees(case, oracle.attention, sdpa)


def test_token_logprobs():
    case = LOSS["ragged"]
    labels, softcap = torch.tensor(case.options["labels"]).long(), case.options["softcap"]

    def logprobs(hidden, weight):
        return -F.cross_entropy(softcap * torch.tanh(hidden @ weight.T / softcap).mT, labels, reduction="none")

    assert_agrees(case, oracle.token_logprobs, logprobs)


def test_rms_norm():
    assert_agrees(NORM["wide"], oracle.rms_norm, lambda x, weight: F.rms_norm(x, (200,), weight + 1, eps=0.1))
