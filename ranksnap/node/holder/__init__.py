"""A process outside the job that copies one GPU's memory, for one operation. `gpu/holders.py` starts it."""
