# Continued pretraining on plain text.
extends: common.yaml
mixture:
  informs: [{data_files: examples/logbook.txt}]
trainer:
  trainer_type: base
  save_directory: runs/base
