"""The ranks of one init_process_group: their operations are matched, and a stall is diagnosed."""
