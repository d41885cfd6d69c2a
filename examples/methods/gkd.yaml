# The base model learns from its instruction-tuned sibling: on its own samples in half of the steps, else on the chats.
extends: common.yaml
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct # for its chat template and its end token
teacher_model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
mixture:
  informs: [{data_files: examples/chats.jsonl}]
trainer:
  trainer_type: gkd
  lmbda: 0.5
  beta: 0.5
  max_new_tokens: 16
  lora: {rank: 8, trainable_tokens: ["<|im_start|>", "<|im_end|>"]}
  learning_rate: 1e-3
  save_directory: runs/gkd
