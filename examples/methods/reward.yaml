# A reward model: a new head learns to score the chosen reply higher.
extends: common.yaml
mixture:
  informs: [{data_files: examples/preferences.jsonl}]
trainer:
  trainer_type: reward
  learning_rate: 2e-5
  save_directory: runs/reward
