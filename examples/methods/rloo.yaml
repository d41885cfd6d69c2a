# As grpo.yaml, with each sample's baseline taken from the others of its prompt. `gspo` takes the same keys.
extends: grpo.yaml
trainer:
  trainer_type: rloo
  save_directory: runs/rloo
