"""What people see of a run: its progress, its figures and its sources."""
