# The instruction-tuned model replies to the chats' prompts, and the base model learns those replies.
extends: common.yaml
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct # for its chat template and its end token
teacher_model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
mixture:
  informs: [{data_files: examples/chats.jsonl}]
trainer:
  trainer_type: seq_kd
  max_completion_length: 16
  lora: {rank: 8, trainable_tokens: ["<|im_start|>", "<|im_end|>"]}
  learning_rate: 1e-3
  save_directory: runs/seq_kd
