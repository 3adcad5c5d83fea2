"""What every part needs: messages, progress, tensors' memory, and torch's flags and private names."""
