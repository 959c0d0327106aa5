"""The HTTP API: its server, and a client that imports none of the server's libraries."""
