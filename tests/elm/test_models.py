import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from easydel.infra.elarge_model import build_model, find_model, infer_task_from_hf_config, resolve_task
from easydel.infra.factory import TaskType

ARCHITECTURES = [
    ("LlamaForCausalLM", {}, "CAUSAL_LM"),
    ("GPT2LMHeadModel", {}, "CAUSAL_LM"),
    ("Gemma3ForCausalLM", {}, "CAUSAL_LM"),
    ("BertForSequenceClassification", {}, "SEQUENCE_CLASSIFICATION"),
    ("T5ForConditionalGeneration", {"is_encoder_decoder": True}, "SEQUENCE_TO_SEQUENCE"),
    ("T5WithLMHeadModel", {"is_encoder_decoder": True}, "SEQUENCE_TO_SEQUENCE"),
    ("WhisperForConditionalGeneration", {"num_mel_bins": 80}, "SPEECH_SEQUENCE_TO_SEQUENCE"),
    ("WhisperForAudioClassification", {}, "AUDIO_CLASSIFICATION"),
    ("UniSpeechForSequenceClassification", {"conv_dim": [512]}, "AUDIO_CLASSIFICATION"),
    ("Qwen2VLForConditionalGeneration", {}, "IMAGE_TEXT_TO_TEXT"),
    ("Mistral3ForConditionalGeneration", {"vision_config": {"a": 1}}, "IMAGE_TEXT_TO_TEXT"),
    ("VisionEncoderDecoderModel", {}, "VISION_LM"),
    ("ViTForImageClassification", {}, "IMAGE_CLASSIFICATION"),
    ("CLIPModel", {}, "ZERO_SHOT_IMAGE_CLASSIFICATION"),
    ("SiglipModel", {"vision_config": {"a": 1}}, "ZERO_SHOT_IMAGE_CLASSIFICATION"),
    ("CLIPVisionModel", {}, "BASE_VISION"),
    ("Dinov2Model", {"image_size": 518}, "BASE_VISION"),
    ("BertModel", {}, "BASE_MODULE"),
]


@pytest.mark.parametrize(("architecture", "keys", "task"), ARCHITECTURES)
def test_the_task_of_a_folder(write, architecture, keys, task):
    write("m/config.json", json.dumps({"architectures": [architecture], **keys}).encode("utf-8-sig"))
    assert infer_task_from_hf_config("m") is TaskType[task]
    assert resolve_task({"model": {"name_or_path": "m", "task": "auto-bind"}}) is TaskType[task]


def test_every_task_can_be_inferred():
    assert {TaskType[task] for *_, task in ARCHITECTURES} == set(TaskType) - {TaskType.AUTO_BIND}


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("m/config.json", '{"architectures": ["BertForMaskedLM"]}', "BertForMaskedLM"),
        ("m/config.json", "{}", "architectures: none"),
        ("m/config.json", "{", "not valid JSON"),
        ("m/weights", "", "has no config.json"),
        ("m/adapter_config.json", "{}", "model.adapter"),
        ("other", "", "no model folder"),
    ],
)
def test_no_task_comes_with_a_reason(write, caplog, name, content, reason):
    write(name, content)
    assert infer_task_from_hf_config("./m") is None
    assert reason in caplog.text
    assert resolve_task({"model": {"name_or_path": "./m"}}) is TaskType.CAUSAL_LM


class GatedHub(BaseHTTPRequestHandler):
    body = b'{"architectures": ["T5ForConditionalGeneration"]}'

    def do_HEAD(self):
        allowed = self.headers["Authorization"] == "Bearer key"
        self.send_response(200 if allowed else 401)
        headers = {"ETag": '"abc"', "X-Repo-Commit": "a" * 40} if allowed else {"X-Error-Code": "GatedRepo"}
        for header in (headers | {"Content-Length": len(self.body)}).items():
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)


def test_a_gated_model_needs_the_token_and_then_works_offline(tmp_path):
    code = """
import os
from huggingface_hub import constants
from easydel.infra.elarge_model import infer_task_from_hf_config as infer
print(infer("org/gated"))
os.environ["HF_TOKEN"] = "key"
print(infer("org/gated").name)
constants.HF_HUB_OFFLINE = True
print(infer("org/gated").name, infer("org/other"))
"""
    with HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        environment |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
        hub.shutdown()
    assert result.stdout.split() == ["None", "SEQUENCE_TO_SEQUENCE", "SEQUENCE_TO_SEQUENCE", "None"], result.stderr
    assert "org/gated is gated" in result.stderr and "org/other is not a folder or in the Hub's cache" in result.stderr


@pytest.fixture
def toy(registry, write):
    @registry.register_module(TaskType.CAUSAL_LM, dict, "toy")
    class Toy:
        @classmethod
        def from_pretrained(cls, name_or_path, **options):
            return name_or_path, options

    sizes = {"num_attention_heads": 6, "num_key_value_heads": 1, "max_position_embeddings": 128}
    write("toy/config.json", json.dumps({"model_type": "toy", "architectures": ["ToyForCausalLM"], **sizes}))
    write("run.yaml", "model: {name_or_path: toy}\ntrainer:\n  max_length: 128\n  total_batch_size: 6\n")
    return Toy


def test_build_model_hands_the_config_over(toy, caplog):
    config = {
        "model": {"name_or_path": "toy", "extra_kwargs": {"num_labels": 3}},
        "teacher_model": {"name_or_path": "toy"},
        "loader": {"dtype": "fp16", "precision": "HIGH"},
        "quantization": {"model": "nf4"},
    }
    name, options = build_model(config, abstract=True)
    assert (name, options["num_labels"], options["abstract"], options["seed"]) == ("toy", 3, True, 0)
    assert (options["dtype"], options["param_dtype"], options["precision"]) == ("float16", "float32", "high")
    assert options["base_config"]["quantization"] == {"model": "nf4", "block_size": 64}
    assert options["sharding"]["axis_dims"] == (1, -1, 1, 1, 1)
    assert "quantization" not in build_model(config, "teacher_model")[1]["base_config"]
    task, registration, hf_config = find_model(config)
    assert (task, registration.module, hf_config["num_labels"]) == (TaskType.CAUSAL_LM, toy, 3)
    assert not caplog.messages


def test_the_model_judges_its_dtypes_and_axes_and_training_its_data(toy, easydel, caplog):
    config = {
        "model": {"name_or_path": "toy"},
        "loader": {"dtype": "fp64", "param_dtype": "fp8"},
        "sharding": {"partition_axis": {"colour": "tp"}},
        "mixture": {"informs": [{"data_files": "a", "type": "cvs"}]},
        "trainer": {"keep_best": True},
    }
    _, options = build_model(config)
    assert (options["dtype"], options["param_dtype"]) == ("float64", "float8_e5m2")
    assert options["base_config"]["partition_axis"] == {"colour": "tp"} and not caplog.messages
    result = easydel("validate", "run.yaml", "--check-model", "--devices", "4", "sharding.partition_axis.colour=tp")
    assert "6 rows don't divide over 4 shards (dp x fsdp x ep)" in result.err and result.err.count("error:") == 1


def test_a_default_length_is_noted_only_where_it_applies(toy, write, easydel):
    validate = "validate", write("a.yaml", "model: {name_or_path: toy}\ntrainer: {seed: 1}"), "--check-model"
    assert "its default of 1024 tokens is more than" in easydel(*validate).err
    assert "1024" not in easydel(*validate, "trainer.trainer_type=embedding").err


def test_build_model_refuses_early(toy, write):
    write("other/config.json", '{"model_type": "toys"}')
    for model, message in (
        ({"name_or_path": "other"}, "mean toy"),
        ({"name_or_path": "toy", "task": "seq2seq"}, "tasks"),
    ):
        with pytest.raises(ValueError, match=message):
            build_model({"model": model})
    with pytest.raises(ValueError, match="no reward_model"):
        build_model("run.yaml", "reward_model")


def test_a_family_with_one_head_needs_no_task(registry, write):
    for task in (TaskType.BASE_MODULE, TaskType.SEQUENCE_CLASSIFICATION):
        registry.register_module(task, dict, "bert")(type("Bert", (), {}))
    write("m/config.json", '{"model_type": "bert", "architectures": ["BertForMaskedLM"]}')
    assert find_model({"model": {"name_or_path": "m"}})[0] is TaskType.SEQUENCE_CLASSIFICATION


def test_with_no_model_package(registry, write, easydel):
    with pytest.raises(ImportError, match="easydel-models"):
        build_model({"model": {"name_or_path": "org/model"}})
    write("m/config.json", '{"model_type": "toy"}')
    result = easydel("validate", write("run.yaml", "model: {name_or_path: m}"), "--check-model")
    assert result.status == 0 and "can't check the architecture" in result.err


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("--check-model --devices 3", None),
        ("--check-model --devices 4 sharding.axis_dims=1,-1,1,2,1", None),
        ("--devices 6 sharding.axis_dims=1,3,1,1,1 sharding.dcn_axis_dims=2,1,1,1,1", None),
        ("--devices 4", "run.yaml:4: trainer.total_batch_size: 6 rows don't divide over 4 shards"),
        ("--devices 4", "use 4 or 8"),
        ("--devices 2 trainer.eval_batch_size=3", "trainer.eval_batch_size"),
        ("--devices 3 sharding.axis_dims=1,-1,1,2,1", "needs a multiple of 2 devices, not 3"),
        ("--devices 4 sharding.axis_dims=1,2,1,1,1", "needs 2 devices, not 4"),
        ("--check-model sharding.axis_dims=1,1,1,4,1", "tp=4 doesn't divide the 6 heads of model; use 1, 2, 3, 6"),
        ("--check-model --devices 4 sharding.axis_dims=1,1,1,-1,1", "tp=4"),
        ("--check-model trainer.max_length=129", "129 tokens is more than the context length of model, 128"),
        ("--check-model trainer.max_length=256 model.extra_kwargs.rope_scaling.factor=2", None),
        ("--check-model model.extra_kwargs.text_config.max_position_embeddings=64", "context length of model, 64"),
        ("--check-model model.extra_kwargs.model_type=toys", "Did you mean toy"),
        ("--check-model model.name_or_path=./gone", "no model folder"),
    ],
)
def test_devices_and_model_checks(toy, easydel, arguments, error):
    result = easydel("validate", "run.yaml", *arguments.split())
    assert result.status == bool(error), result.err
    assert (error or "") in result.err and result.err.count("error:") == bool(error)
