"""A job's files: those that a restore must find, and the temporary ones that travel with it.

The keeper and the agent call `steps`. Every path of a job is reached through `root.JobRoot`.
"""
