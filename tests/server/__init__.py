"""Running a server: who may call it, its limits, its logs and its metrics."""
