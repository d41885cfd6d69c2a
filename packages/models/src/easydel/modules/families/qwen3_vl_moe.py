"""Qwen3-VL with experts, which a checkpoint holds in two tensors for each layer."""

from dataclasses import replace

from easydel.infra.base_module import WeightTable
from easydel.infra.base_module.hf.source import Source
from easydel.infra.factory import TaskType

from ..layers import ExpertsSpec, MLPSpec
from ..registration import register
from .qwen3_moe import Qwen3MoeConfig
from .qwen3_vl import InterleavedAxes, Qwen3VLConfig, Qwen3VLForConditionalGeneration, Qwen3VLVisionConfig


class Qwen3VLMoeTextConfig(InterleavedAxes, Qwen3MoeConfig):
    model_type = "qwen3_vl_moe_text"
    intermediate_size, moe_intermediate_size = 5632, 1408
    num_attention_heads = num_key_value_heads = 16
    num_experts, num_experts_per_tok = 60, 4
    max_position_embeddings = 128000
    rope_theta = 5e5
    _inputs_first: tuple[str, ...] = ("experts",)  # as the releases store them
    _unsaved = ("_inputs_first",)

    @property
    def weight_table(self) -> WeightTable:  # type: ignore[override]
        return WeightTable(rename={r"experts.{}.(\w+).weight": r"experts.\1"}, untransposed=self._inputs_first)

    def mlp_spec(self, index: int) -> MLPSpec | ExpertsSpec:
        if not isinstance(spec := super().mlp_spec(index), ExpertsSpec):
            return spec
        return ExpertsSpec(replace(spec.router, normalize=True), replace(spec.expert, fused="halves"))

    def fit_checkpoint(self, source: Source | None) -> None:
        # transformers saves them with their outputs first, and tells the two ways apart by shape alone.
        width, inner = self.hidden_size, self.moe_intermediate_size
        saved = {"experts.gate_up_proj": (2 * inner, width), "experts.down_proj": (width, inner)}
        tensors = source.tensors() if source else {}
        if found := {end: one.shape[1:] for name, one in tensors.items() for end in saved if name.endswith(end)}:
            self._inputs_first = tuple(end for end, shape in found.items() if shape != saved[end])


class Qwen3VLMoeVisionConfig(Qwen3VLVisionConfig):
    model_type = "qwen3_vl_moe_vision"


class Qwen3VLMoeConfig(Qwen3VLConfig):
    model_type = "qwen3_vl_moe"
    text_class, vision_class = Qwen3VLMoeTextConfig, Qwen3VLMoeVisionConfig


@register(TaskType.VISION_LM, TaskType.IMAGE_TEXT_TO_TEXT)
class Qwen3VLMoeForConditionalGeneration(Qwen3VLForConditionalGeneration):
    config_class = Qwen3VLMoeConfig
