"""The task of a checkpoint, among the installed families."""

import pytest

from easydel.infra.factory import Registry, TaskType, registry
from easydel.infra.factory.inference import infer_task


@pytest.mark.parametrize(
    ("model_type", "architecture", "trained", "as_saved"),
    [
        ("llama", "LlamaForSequenceClassification", "SEQUENCE_CLASSIFICATION", None),
        ("llama", "LlamaModel", "BASE_MODULE", None),
        ("llama", None, "CAUSAL_LM", None),
        # These end in "Model", but transformers gives them heads.
        ("gpt2", "GPT2DoubleHeadsModel", "CAUSAL_LM", None),
        ("qwen2", "Qwen2ForRewardModel", "CAUSAL_LM", None),
        # These families have no class without a head.
        ("t5", "T5Model", "SEQUENCE_TO_SEQUENCE", None),
        ("whisper", "WhisperModel", "SPEECH_SEQUENCE_TO_SEQUENCE", None),
        ("whisper", None, "SPEECH_SEQUENCE_TO_SEQUENCE", None),
        ("llava", None, "IMAGE_TEXT_TO_TEXT", None),
        ("clip", None, "ZERO_SHOT_IMAGE_CLASSIFICATION", None),
        # A head that we lack: training needs a new one, and loading drops it, as AutoModel does.
        ("distilbert", "DistilBertForMaskedLM", "SEQUENCE_CLASSIFICATION", "BASE_MODULE"),
        ("vit", "ViTForMaskedImageModeling", "IMAGE_CLASSIFICATION", "BASE_VISION"),
        ("unknown", None, "CAUSAL_LM", None),
    ],
)
def test_the_task_of_a_checkpoint(model_type, architecture, trained, as_saved):
    config = {"model_type": model_type, "architectures": architecture and [architecture]}
    assert infer_task(config, registry) is TaskType[trained]
    assert infer_task(config, registry, as_saved=True) is TaskType[as_saved or trained]


def test_a_class_is_found_by_its_own_name():
    own = Registry()
    for task, name in (TaskType.CAUSAL_LM, "Writer"), (TaskType.SEQUENCE_CLASSIFICATION, "JudgeModel"):
        own.register_module(task, dict, "acme")(type(name, (), {}))
    assert infer_task({"model_type": "acme", "architectures": ["JudgeModel"]}, own) is TaskType.SEQUENCE_CLASSIFICATION


def test_a_masked_model_is_known_by_its_name_alone():
    config = {"model_type": "distilbert", "architectures": ["DistilBertForMaskedLM"]}
    assert infer_task(config, Registry()) is TaskType.SEQUENCE_CLASSIFICATION


def test_a_named_head_needs_no_family(monkeypatch):
    monkeypatch.delattr(Registry, "load")
    assert infer_task({"model_type": "llama", "architectures": ["LlamaForCausalLM"]}, registry) is TaskType.CAUSAL_LM
