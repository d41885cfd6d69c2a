# Preferences with no reference model.
extends: common.yaml
mixture:
  informs: [{data_files: examples/preferences.jsonl}]
trainer:
  trainer_type: orpo
  beta: 0.1
  learning_rate: 1e-6
  save_directory: runs/orpo
