"""Makes a job's names, addresses and ports follow it. `model/whereabouts.py` has the terms."""
