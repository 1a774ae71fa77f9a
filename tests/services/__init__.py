"""Loopback recorders for hosted tracking services, and their vendors' clients to compare with."""
