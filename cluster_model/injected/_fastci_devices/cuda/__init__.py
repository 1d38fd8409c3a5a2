"""`torch.cuda` and `nvidia-smi`, on the compiled device."""
