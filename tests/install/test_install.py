"""Runs the commands of docs/install.md in new environments, then uses what they installed with the sources gone."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
UV = shutil.which("uv") or os.environ.get("HATCH_UV", "uv")
BLOCKS = [
    block.splitlines() for block in re.findall(r"```sh\n(.*?)```", (ROOT / "docs/install.md").read_text(), re.DOTALL)
]
COMMANDS = dict(zip(("uv-git", "pip-git", "uv-path", "pip-path", "pip-wheel"), BLOCKS, strict=True))
COMMANDS["uv-wheel"] = [f"uv {line}" for line in COMMANDS["pip-wheel"]]
WHEELS = dict(zip(("kernels", "hypergraph", "models", "inference", "trainers"), COMMANDS["uv-wheel"][3:], strict=True))

USES = {
    "etils": "from easydel.infra.etils import EasyDeLOptimizers as O; assert O('AdamW') == 'adamw'",
    "factory": "from easydel.infra.factory import registry; assert registry.model_types() == []",
    "elm": "from easydel.infra.elarge_model import coerce_dtype; assert coerce_dtype('bf16').itemsize == 2",
}
HEAVY = {"jax", "jaxlib", "flax", "eformer", "torch", "transformers"}


def shell(command, cwd, environment=None, check=True):
    environment = (environment or os.environ) | {"UV": UV}
    script = f'uv() {{ command "$UV" "$@"; }}; {command}'
    result = subprocess.run(["bash", "-ec", script], cwd=cwd, env=environment, capture_output=True, text=True)
    assert not (check and result.returncode), f"{command}\n{result.stdout}\n{result.stderr}"
    return result


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree's packages, committed to a repository of their own, with wheels built."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("packages", "examples/plugin"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    identity = "-c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"
    shell(f"git init -q; git add .; git {identity} commit -qm snapshot; uv build --all-packages --wheel", folder)
    return folder


class Environment:
    def __init__(self, folder, repository, pip=False):
        self.repository, self.checkout, self.work = repository, folder / "checkout", folder / "work"
        self.work.mkdir(parents=True)
        self.variables = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")} | {
            "VIRTUAL_ENV": str(folder / "venv"),
            "PATH": f"{folder / 'venv/bin'}{os.pathsep}{os.environ['PATH']}",
            "REPO": repository.as_uri(),
        }
        self.variables.pop("UV_PYTHON", None)
        shell(f"uv venv {'--seed' * pip} --python '{sys.executable}' venv", folder)
        self.seeded = self.packages()

    def install(self, command):
        shutil.copytree(self.repository, self.checkout)
        shell(command, self.checkout, self.variables)
        shutil.rmtree(self.checkout)
        return self.packages() - self.seeded

    def packages(self):
        return {package["name"] for package in json.loads(self.run("uv pip list --format json").stdout)}

    def run(self, command, check=True):
        return shell(command, self.work, self.variables, check)

    def python(self, code):
        (self.work / "script.py").write_text(code)
        self.run("python script.py")


@pytest.fixture
def environment(tmp_path, repository):
    yield Environment(tmp_path / "new", repository)
    shutil.rmtree(tmp_path / "new")


@pytest.fixture(params=["wheel", pytest.param("git", marks=pytest.mark.slow)])
def install(request, environment):
    """Installs one package with what it needs, and gives the names of all that came."""

    def install(package, extras=""):
        url = f'"easydel-{package}{extras} @ git+$REPO#subdirectory=packages/{package}"'
        return environment.install(WHEELS[package] if request.param == "wheel" else f"uv pip install {url}")

    return install


def ours(installed):
    return {name.removeprefix("easydel-") for name in installed if name.startswith("easydel")}


@pytest.mark.parametrize("way", COMMANDS)
def test_the_config_packages(tmp_path, repository, way):
    for count, (layer, command) in enumerate(zip(USES, COMMANDS[way], strict=False), 1):
        environment = Environment(tmp_path / layer, repository, pip=way.startswith("pip"))
        installed = environment.install(command)
        assert ours(installed) == set(list(USES)[:count])
        assert not installed & HEAVY if layer == "elm" else len(installed) == count
        environment.python(USES[layer])
    (environment.work / "run.yaml").write_text("model: {name_or_path: m}\ntrainer: {learning_rate: 1e-4}")
    assert environment.run("easydel validate run.yaml").stdout == "run.yaml: ok\n"
    assert "jax is not installed" in environment.run("easydel doctor").stdout
    assert "easydel-trainers" in environment.run("easydel train run.yaml", check=False).stderr
    assert "easydel-inference" in environment.run("easydel serve m", check=False).stderr


def test_the_example_plugin(environment):
    environment.install(f"{COMMANDS['uv-wheel'][2]}; uv pip install ./examples/plugin")
    (environment.work / "run.yaml").write_text("model: {name_or_path: m}\ntrainer: {total_batch_size: 2}")
    assert environment.run("easydel tokens run.yaml trainer.max_length=50").stdout == "100\n"
    assert re.search(r"model types +bigram", environment.run("easydel doctor").stdout)


def test_kernels_alone(environment, install):
    installed = install("kernels")
    assert ours(installed) == {"etils", "kernels"} and "flax" not in installed
    environment.python("""
import jax, numpy as np
from easydel.kernels import attention, linear_cross_entropy
values = np.arange(3.0, dtype="float32").reshape(1, 3, 1, 1)
np.testing.assert_allclose(jax.jit(attention)(0 * values, values, values).ravel(), [0, 0.5, 1], atol=1e-6)
hidden, weight = np.zeros((2, 4), "float32"), np.ones((5, 4), "float32")
total, count = jax.jit(linear_cross_entropy)(hidden, weight, np.array([1, -100]))
np.testing.assert_allclose([total, count], [np.log(5), 1], rtol=1e-6)
""")


def test_hypergraph_alone(environment, install):
    assert ours(install("hypergraph")) == {"hypergraph"}
    environment.python("""
import numpy as np, optax
from flax import nnx
from easydel.core.hypergraph import DatasetNode, HyperGraph, LossNode, ModuleNode, Task
rows = [{"x": np.float32([x]), "y": np.float32([3 * x])} for x in (-1, 1)]
graph = HyperGraph()
graph.add("data", DatasetNode(rows, batch_size=2))
net = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
graph.add("net", ModuleNode(net, forward=lambda n, x: n.module(x["data"]["x"]), optimizer=optax.sgd(0.5)))
graph.add("loss", LossNode(forward=lambda n, x: ((x["net"] - x["data"]["y"]) ** 2).mean()))
graph.run([Task(train=True, steps=2)], out_dir="out")
np.testing.assert_allclose(graph["*/net"].module.kernel[...], 3, rtol=1e-5)
""")
    assert (environment.work / "out/checkpoints/2").is_dir()


def write_run(environment):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 4, "eos_token_id": 0, **sizes}
    vocabulary = {"</s>": 0, "one": 1, "two": 2, "three": 3}
    files = {
        "tiny/config.json": model,
        "tiny/tokenizer_config.json": {"eos_token": "</s>"},
        "tiny/tokenizer.json": {
            "added_tokens": [],
            "pre_tokenizer": {"type": "Whitespace"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "</s>"},
        },
        "rows.json": [{"text": "one two three"}] * 4,
        "run.json": {
            "model": {"name_or_path": "tiny", "from_scratch": True},
            "loader": {"dtype": "fp32"},
            "mixture": {"informs": [{"data_files": "rows.json"}], "cache_dir": "cache"},
            "trainer": {"learning_rate": 0.01, "max_length": 8, "total_batch_size": 2, "max_training_steps": 10},
        },
    }
    (environment.work / "tiny").mkdir()
    for name, content in files.items():
        (environment.work / name).write_text(json.dumps(content))


def test_models_alone(environment, install):
    installed = install("models")
    assert ours(installed) == {"etils", "factory", "kernels", "models"} and not installed & {"torch", "transformers"}
    write_run(environment)
    environment.python("""
import numpy as np
from easydel.modules import load_model
load_model("tiny", from_scratch=True).save_pretrained("saved")
model = load_model("saved")
assert model.generate([[1, 2]], max_new_tokens=1)[0, 2] == model(np.array([[1, 2]])).logits[0, -1].argmax()
""")


def test_inference_alone(environment, install):
    installed = install("inference", "[serve]")
    assert ours(installed) == {"etils", "factory", "elm", "kernels", "models", "inference"}
    assert not installed & {"grain", "datasets", "eformer", "torch", "transformers"}
    environment.run("uv pip uninstall orbax-checkpoint")  # Flax brings it and Optax, and itself imports only Optax.
    write_run(environment)
    environment.python("""
from easydel.modules import load_model
model = load_model("tiny", from_scratch=True)
model.save_pretrained("tiny")
words = [["</s>", "one", "two", "three"][token] for token in model.generate([[1, 2]], max_new_tokens=4)[0, 2:]]
open("expected", "w").write(" ".join(words).partition("</s>")[0])
""")
    expected = (environment.work / "expected").read_text().split()
    template = "'model.chat_template={{ messages[-1].content }}'"
    chat = environment.run(f"echo one two | easydel chat tiny {template} --max-new-tokens 4")
    assert chat.stdout.split() == expected != []

    command = [environment.work.parent / "venv/bin/easydel", "serve", "tiny", "--port", "0", "esurge.max_num_seqs=1"]
    options = {"cwd": environment.work, "env": environment.variables, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as server:
        try:
            address = next(found[0] for line in server.stdout if (found := re.search(r"http://[\d.:]+", line)))
            body = json.dumps({"model": "tiny", "prompt": "one two", "max_tokens": 4}).encode()
            request = Request(f"{address}/v1/completions", body, {"Content-Type": "application/json"})
            with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
                assert json.load(response)["choices"][0]["text"].split() == expected
        finally:
            server.terminate()
            server.communicate(timeout=60)
    assert server.returncode == 0


def test_the_full_stack(environment, install):
    installed = install("trainers")
    assert len(ours(installed)) == 8 and "torch" not in installed
    write_run(environment)
    environment.run("easydel train run.json trainer.save_directory=run")
    losses = [json.loads(line)["loss"] for line in (environment.work / "run/metrics.jsonl").read_text().splitlines()]
    assert len(losses) == 10 and losses[-1] < losses[0]
    assert list((environment.work / "run/export").glob("*.safetensors"))


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="they have wheels only for our oldest Python")
def test_the_oldest_versions_that_we_allow(environment):
    """They train, resume to the bits of an unbroken run, export and generate, and two devices give one's losses."""
    environment.install("uv pip install --no-editable --resolution lowest-direct ./packages/*")
    listed = json.loads(environment.run("uv pip list --format json").stdout)
    installed = {package["name"]: Version(package["version"]) for package in listed}
    for path in ROOT.glob("packages/*/pyproject.toml"):
        for need in map(Requirement, tomllib.loads(path.read_text())["project"]["dependencies"]):
            (floor,) = (Version(one.version) for one in need.specifier if one.operator == ">=")
            assert installed[need.name] == floor, f"{path}: nothing tries the floor of {need}"

    write_run(environment)
    for name, overrides in {"full": "", "qlora": "trainer.lora.rank=2 quantization.model=nf4"}.items():
        train = f"easydel train run.json {overrides} mixture.eval_fraction=1 trainer.save_directory={name}"
        environment.run(f"{train}-whole; {train} trainer.max_training_steps=4; {train}")
        environment.run(f"easydel export {name} {name}-out; easydel generate {name}-out --prompt one")
        resumed, whole = (environment.work / folder for folder in (f"{name}-out", f"{name}-whole/export"))
        assert (resumed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()

    environment.run("JAX_NUM_CPU_DEVICES=2 easydel train run.json mixture.eval_fraction=1 trainer.save_directory=mesh")
    logs = ((environment.work / run / "metrics.jsonl").read_text().splitlines() for run in ("mesh", "full-whole"))
    sharded, alone = ([row["loss"] for row in map(json.loads, lines) if "loss" in row] for lines in logs)
    assert alone and sharded == pytest.approx(alone, rel=1e-4)
