"""The log, HTML displays, charts and traces, from the same plain records."""
