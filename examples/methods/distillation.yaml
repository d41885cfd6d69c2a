# A new two-layer student learns from the full model.
extends: common.yaml
model:
  from_scratch: true
  extra_kwargs: {num_hidden_layers: 2}
teacher_model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
mixture:
  informs: [{data_files: examples/chats.jsonl}]
trainer:
  trainer_type: distillation
  alpha: 0.5
  temperature: 2.0
  learning_rate: 1e-3
  save_directory: runs/distillation
