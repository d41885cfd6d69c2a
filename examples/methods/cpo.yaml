# SimPO: preferences with no reference model, from each reply's log-probability per token.
extends: common.yaml
mixture:
  informs: [{data_files: examples/preferences.jsonl}]
trainer:
  trainer_type: cpo
  loss_type: simpo
  beta: 2
  simpo_gamma: 0.5
  cpo_alpha: 0
  learning_rate: 1e-6
  save_directory: runs/cpo
