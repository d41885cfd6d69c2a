# The base model replies to the chats' prompts, and its instruction-tuned sibling corrects every token.
extends: common.yaml
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct # for its chat template and its end token
teacher_model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
mixture:
  informs: [{data_files: examples/chats.jsonl}]
trainer:
  trainer_type: on_policy_distillation
  alpha: 1.0
  temperature: 1.0
  max_completion_length: 16
  lora: {rank: 8, trainable_tokens: ["<|im_start|>", "<|im_end|>"]}
  learning_rate: 1e-3
  save_directory: runs/on_policy_distillation
