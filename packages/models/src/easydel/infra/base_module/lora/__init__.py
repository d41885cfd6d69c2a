"""LoRA adapters, and PEFT's folders. The public names are in `modules.lora`."""
