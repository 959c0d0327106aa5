"""Records that cross a boundary. Pure: no I/O, and no import of the rest of ranksnap."""
