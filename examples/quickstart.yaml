# Teaches a 135M chat model to answer like a sailor. Run it from the repository's root:
#   easydel train examples/quickstart.yaml
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
loader:
  dtype: fp32                 # the fastest on most CPUs; use bf16 on a GPU or TPU
mixture:
  informs:
    - data_files: examples/chats.jsonl
  eval_fraction: 8            # rows held out
trainer:
  lora: {rank: 16, alpha: 32} # leave out, and lower the rate to 1e-4, to train every weight
  learning_rate: 1e-3
  scheduler: cosine
  total_batch_size: 1
  max_length: 256             # about four chats are packed into each row
  num_train_epochs: 2
  sample_prompts: [What is the capital of Spain?]
  sample_max_new_tokens: 32
  save_directory: runs/quickstart
