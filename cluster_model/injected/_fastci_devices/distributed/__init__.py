"""`torch.distributed`: stands in for NCCL, and watches gloo and the stores."""
