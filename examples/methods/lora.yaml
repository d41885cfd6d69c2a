# Supervised fine-tuning of an adapter.
extends: common.yaml
mixture:
  informs: [{data_files: examples/chats.jsonl}]
trainer:
  trainer_type: sft
  lora: {rank: 16, alpha: 32}
  learning_rate: 1e-3
  save_directory: runs/lora
