"""Python code that leans on CPython's internals. The probe does so too, in C."""
