"""Configuration, the memory guard, batches and telemetry."""
