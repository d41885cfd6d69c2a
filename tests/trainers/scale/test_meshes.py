"""`easydel train` on eight virtual devices, against the same config on one."""

import pytest

from tests.trainers.scale import runs
from tests.trainers.scale.runs import EVALUATED, mesh

pytestmark = pytest.mark.heavy
PAIRS = [{"prompt": f"{n}?" * (1 + n % 3), "chosen": f"{2 * n}", "rejected": "no" * (1 + n % 4)} for n in range(20)]
OVERRIDES = {"embed": ["fsdp", "sp"], "batch": "fsdp", "mlp": "dp"}

# name: (model, sharding, other settings)
QUICK = {
    "dense-slices-tp-sp": ("dense", mesh(fsdp=1, tp=2, sp=2, dcn={"fsdp": 2}), {}),
}
SLOW = {
    **{
        f"{model}-{axis}": (model, mesh(**{axis: 8}), {})
        for model in ("dense", "expert")
        for axis in ("dp", "fsdp", "ep", "tp", "sp")
    },
    "expert-dp-ep-tp": ("expert", mesh(dp=2, ep=2, tp=2), EVALUATED),
    "dense-overrides": ("dense", mesh(dp=2, fsdp=2, sp=2, partition_axis=OVERRIDES), {}),
    "expert-overrides": ("expert", mesh(fsdp=2, tp=4, partition_axis={"expert": "tp", "vocab": None}), {}),
    "expert-slices-ep-sp": ("expert", mesh(fsdp=1, ep=2, sp=2, dcn={"fsdp": 2}), EVALUATED),
    "lora-dropout": ("dense", mesh(fsdp=2, tp=2, sp=2), {"lora": {"dropout": 0.1}}),
    "lora-experts": ("expert", mesh(fsdp=2, ep=2, tp=2), {"lora": {"rank": 8}, "gradient_accumulation_steps": 2}),
    "frozen-noisy": ("dense", mesh(fsdp=2, tp=2, sp=2), {"frozen_parameters": "layers.0", "neftune_noise_alpha": 5}),
    "new-tokens": ("dense", mesh(fsdp=4, tp=2), {"special_tokens": ["+1"], "lora": {"modules_to_save": ["lm_head"]}}),
    "adamw_8bit": ("dense", mesh(fsdp=2, tp=2, sp=2), {"optimizer": "adamw_8bit", "max_training_steps": 2}),
    "dpo": ("dense", mesh(fsdp=2, tp=2, sp=2), {"trainer_type": "dpo", "rows": PAIRS}),
    "dpo-packed": ("dense", mesh(dp=2, fsdp=2, tp=2), {"trainer_type": "dpo", "rows": PAIRS}),
    "embedding": ("dense", mesh(fsdp=2, tp=2, sp=2), runs.EMBEDDING),
    "gkd": ("dense", mesh(dp=2, fsdp=2, tp=2), runs.GKD),
    "grpo": ("dense", mesh(dp=2, fsdp=2, tp=2), runs.GRPO),
}
CASES = QUICK | SLOW


@pytest.fixture(scope="module")
def sharded(tmp_path_factory, models, request):
    """The runs of all selected cases. They share a child process, since starting one costs as much as a run."""
    items = [item for item in request.session.items if item.path == request.path]
    folders = {case: tmp_path_factory.mktemp(case) for case in (item.callspec.params["case"] for item in items)}
    calls = []
    for case, folder in folders.items():
        model, sharding, settings = CASES[case]
        calls.append(["train", runs.write_config(folder, models(model), sharding=sharding, **settings)])
    results = runs.on_eight_devices(runs.__name__, calls)
    return {case: (folder / "run", replies) for (case, folder), replies in zip(folders.items(), results, strict=True)}


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)])
def test_a_mesh_trains_evaluates_generates_and_exports_as_one_device_does(case, sharded, alone):
    model, _, settings = CASES[case]
    (run, replies), reference = sharded[case], alone(model, **settings)
    assert replies == reference.replies and len(replies) == 2 * len(settings.get("sample_prompts", ()))
    runs.assert_same_run(run, reference.folder)
