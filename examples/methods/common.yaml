# What the examples in this folder share. Each is a few steps that two CPU cores can make; run them from the
# repository's root, as in `easydel train examples/methods/dpo.yaml`.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
loader:
  dtype: fp32
mixture:
  eval_fraction: 2
trainer:
  learning_rate: 1e-4
  total_batch_size: 2
  max_length: 64
  max_training_steps: 4
