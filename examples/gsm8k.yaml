# Fine-tunes a chat model on GSM8K's worked problems (Cobbe et al., 2021; MIT licence), on one GPU or a TPU host:
#   easydel plan examples/gsm8k.yaml --target h100:1
#   easydel train examples/gsm8k.yaml
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
mixture:
  informs:
    - {type: openai/gsm8k, name: main, split: train}
  eval_fraction: 64           # rows held out
trainer:
  optimizer: adamw_8bit
  learning_rate: 1e-4
  scheduler: cosine
  warmup_ratio: 0.05
  total_batch_size: 8
  max_length: 2048            # about nine problems are packed into each row
  num_train_epochs: 1
  save_directory: runs/gsm8k
