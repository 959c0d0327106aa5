"""Installs and builds the programs and libraries that a node needs."""
