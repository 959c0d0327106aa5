"""What a restore does so that a replica leaves the files and the Unix sockets of its original alone.

The names at the top of a temporary folder are the replica's own. Anywhere else, a file that it writes, locks
or has bound is replaced by one of its own, at a name beside it, which is then mounted at the old name.
"""
