"""Fine-tuning and post-training from one ELM config."""
