"""Shared layers, sliding-window inference, and device and precision selection."""
