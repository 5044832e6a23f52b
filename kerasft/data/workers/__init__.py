"""Tokenizes large files in several processes, since Python renders chats on one thread.

Each is a new Python, as a fork is unsafe under JAX. They exchange JSON and plain bytes.
"""
