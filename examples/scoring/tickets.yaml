# DistilBERT learns which team a message to customer support is for. The messages are model-written.
model:
  name_or_path: distilbert/distilbert-base-uncased
  task: sequence-classification
loader:
  dtype: fp32
mixture:
  informs:
    - data_files: examples/scoring/tickets-train.csv
      format_fields: {message: text, team: label}
  eval_fraction: 12
trainer:
  learning_rate: 1e-4
  max_length: 32
  max_training_steps: 24
  evaluation_steps: 8
  keep_best: true
  metric_for_best_model: f1
  save_directory: runs/tickets
