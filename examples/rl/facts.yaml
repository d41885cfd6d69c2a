# Teaches a small model, by rewards alone, to pick one fact out of a sentence. docs/rl.md has the curve.
model: {name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct}
loader: {dtype: fp32}   # for a CPU
mixture:
  informs: [{data_files: examples/rl/facts.jsonl}]
  eval_fraction: 0.1
trainer:
  trainer_type: grpo
  reward_funcs: ["examples.rl.facts:one_word", "examples.rl.facts:brief"]
  reward_weights: [0.5, 0.5]
  lora: {rank: 16, alpha: 32}
  learning_rate: 3e-4
  total_batch_size: 8
  num_return_sequences: 8
  max_prompt_length: 64
  max_completion_length: 10
  max_training_steps: 30
  evaluation_steps: 5
  save_directory: runs/facts
