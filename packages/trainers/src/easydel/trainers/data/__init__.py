"""Reads data as users have it, and gives training the batches that each method needs."""

from easydel.inference.host.tokenizer import load_tokenizer
from easydel.infra.base_module.text import Tokenizer
from easydel.trainers.data.batching.split import Split
from easydel.trainers.data.length import run_length
from easydel.trainers.data.prepare import Data, check_sources, data_kind, prepare_data

__all__ = ["Data", "Split", "Tokenizer", "check_sources", "data_kind", "load_tokenizer", "prepare_data", "run_length"]
