"""What a run records: losses, speed, dashboards and traces."""
