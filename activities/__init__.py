"""One thin function for each step: heartbeat, call into ranksnap, map errors."""
