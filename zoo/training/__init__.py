"""The trainer, patch sampling, transforms, losses and cross-validation."""
