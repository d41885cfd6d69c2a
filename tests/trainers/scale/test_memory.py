"""What one of eight devices holds: while weights load, while they train, and inside the compiled step."""

import collections
import math
import re
import sys

import jax
import pytest
from safetensors.numpy import load_file

from easydel.infra.elarge_model import load_settings
from easydel.trainers import train
from easydel.trainers.plan.estimate import compile_step
from tests.trainers import tiny
from tests.trainers.scale import runs
from tests.trainers.scale.runs import mesh

pytestmark = pytest.mark.heavy
ROWS, LENGTH, WIDTH, VOCABULARY = 8, 1280, 32, 5002


def fullest_device():
    held = collections.defaultdict(dict)
    for array in jax.live_arrays():
        # On JAX 0.10.0, asking a lone array for its shards makes a cycle, which would keep it alive.
        parts = [array] if len(array.devices()) == 1 else [shard.data for shard in array.addressable_shards]
        for part in parts if array.ndim else ():
            held[part.device][part.unsafe_buffer_pointer()] = part.nbytes
    return max((sum(buffers.values()) for buffers in held.values()), default=0)


def peaks(config):
    """The most bytes on a device whenever the loader returns from a function, and as the first step starts."""
    loading = [0]

    def watch(frame, event, _):
        if event == "return" and frame.f_code.co_filename.endswith("base_module/hf/loading.py"):
            loading.append(fullest_device())
        elif frame.f_code.co_name == "run_step":
            raise InterruptedError(max(loading), fullest_device())

    sys.setprofile(watch)
    with pytest.raises(InterruptedError) as stopped:
        train(config)
    return stopped.value.args


def refusal(config):
    with pytest.raises(ValueError) as error:
        train(config)
    return str(error.value)


def compiled_text(config):
    return compile_step(load_settings(config)).program.as_text()


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    model = tiny.write_model(tmp_path_factory.mktemp("wordy"), **runs.DENSE, vocab_size=VOCABULARY)

    def config(sharding, **trainer):
        return runs.write_config(tmp_path_factory.mktemp("run"), model, sharding=sharding, **trainer)

    calls = [
        ["peaks", config(mesh(fsdp=8))],
        ["refusal", config(mesh(dp=2, fsdp=2, tp=2), total_batch_size=6)],
        ["compiled_text", config(mesh(fsdp=2, tp=2, sp=2), total_batch_size=ROWS, max_length=LENGTH)],
    ]
    results = runs.on_eight_devices("tests.trainers.scale.test_memory", calls)
    weights = sum(tensor.nbytes for tensor in load_file(model / "model.safetensors").values())
    return {"weights": weights} | {name: result for (name, _), result in zip(calls, results, strict=True)}


def test_a_device_holds_at_most_15_percent_of_weights_and_optimizer_state(found):
    loading, training = found["peaks"]
    assert 0.125 <= loading / found["weights"] <= 0.15
    assert 0.125 <= training / (3 * found["weights"]) <= 0.15  # AdamW has two moments.


def test_a_batch_that_does_not_divide_is_refused_with_sizes_that_would(found):
    assert found["refusal"].endswith("total_batch_size: 6 rows don't divide over 4 shards (dp x fsdp x ep); use 4 or 8")


def shapes(text):
    return {tuple(map(int, dims.split(","))) for dims in re.findall(r"f32\[([\d,]+)\]", text)}


def test_the_step_runs_on_shards_and_gathers_no_logits(found):
    text, share = found["compiled_text"], VOCABULARY // 2
    results = re.findall(r"= (.*?) (?:all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)\S*\(", text)
    travelling = shapes(" ".join(results))
    chunk = (3, math.ceil(share / 3), 512)  # 512 tokens' logits, over three tiles of this device's vocabulary
    assert max(shapes(text), key=math.prod) == chunk
    assert not any(shape[-2:] == chunk[1:] for shape in travelling)
    assert not any(VOCABULARY in shape for shape in shapes(text))
    assert share * WIDTH == max(math.prod(shape) for shape in travelling if share in shape), "the head alone"
    assert not any(shape[:2] == (ROWS, LENGTH) and math.prod(shape) >= ROWS * LENGTH * WIDTH for shape in shapes(text))
