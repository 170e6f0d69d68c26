"""The checkpoint format: config, weights, model card, and Hugging Face Hub transfers."""
