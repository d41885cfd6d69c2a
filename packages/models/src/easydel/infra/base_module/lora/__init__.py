"""What fills a `Linear`'s two slots: LoRA factors, and quantized kernels. The public names are in `modules.lora`."""
