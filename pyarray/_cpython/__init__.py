"""The only Python code that leans on CPython's internals or on its version."""
