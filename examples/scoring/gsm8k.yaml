# A short fine-tune on GSM8K's worked problems (Cobbe et al., 2021; MIT licence), sized for a CPU.
# docs/scoring.md scores it before and after, on rows that it doesn't train on.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
loader:
  dtype: fp32
mixture:
  informs:
    - {data_files: gsm8k-test.jsonl, split: "[:32]"}
trainer:
  lora: {rank: 16, alpha: 32}
  learning_rate: 1e-3
  total_batch_size: 1
  max_length: 384
  save_directory: runs/gsm8k-small
