"""Moves bytes: from the disk to the host, and from the host to a GPU. Nothing here decides what to move."""
