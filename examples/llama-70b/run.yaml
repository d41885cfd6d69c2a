# For `easydel plan`: this folder has only the sizes of Llama 3 70B. To train, name the real model and your data.
model: {name_or_path: examples/llama-70b}
mixture:
  informs: [{data_files: examples/chats.jsonl}]
platform: {backend: gpu}
sharding: {axis_dims: [1, -1, 1, 1, 1]}
trainer:
  total_batch_size: 128
  max_length: 4096
  learning_rate: 1e-5
  save_steps: 200
  save_total_limit: 2
  save_directory: runs/llama-70b
