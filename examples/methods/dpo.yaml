# Preferences against a reference, which here is the model with its adapter off.
extends: common.yaml
mixture:
  informs: [{data_files: examples/preferences.jsonl}]
trainer:
  trainer_type: dpo
  beta: 0.1
  lora: {rank: 8}
  learning_rate: 1e-5
  save_directory: runs/dpo
