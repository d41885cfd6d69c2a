# Good and bad replies, one at a time. Each pair in the file gives one of each.
extends: common.yaml
mixture:
  informs: [{data_files: examples/preferences.jsonl}]
trainer:
  trainer_type: kto
  lora: {rank: 8}
  learning_rate: 1e-5
  save_directory: runs/kto
