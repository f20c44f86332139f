"""Kills miners, gateways, audit workers and the database under load, and checks what is left."""
