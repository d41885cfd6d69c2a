# An embedding model learns which code name in a firm's runbooks stands for which system.
model:
  name_or_path: sentence-transformers/all-MiniLM-L6-v2
loader:
  dtype: fp32
mixture:
  informs: [{data_files: examples/runbooks.jsonl}]
  eval_fraction: 24
trainer:
  trainer_type: embedding
  learning_rate: 1e-4
  total_batch_size: 24
  num_train_epochs: 8
  save_directory: runs/embedding
