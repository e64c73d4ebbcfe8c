"""The probe: a C extension that records births and evaluations, and counts references."""
