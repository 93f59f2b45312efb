"""Models and folders from transformers, diffusers and PEFT. None of those is imported before it is in use."""
