# Samples replies to sums, and rewards those whose last number is right.
extends: common.yaml
mixture:
  informs: [{data_files: examples/sums.jsonl}]
trainer:
  trainer_type: grpo
  lora: {rank: 8}
  learning_rate: 1e-5
  num_return_sequences: 4
  max_prompt_length: 48
  max_completion_length: 16
  reward_funcs: [{type: exact_match, pattern: '(\d+)'}]
  save_directory: runs/grpo
