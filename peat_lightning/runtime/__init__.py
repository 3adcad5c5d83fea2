"""What happens in a training step: interception, injection and capture. It knows no trainer."""
