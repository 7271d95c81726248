"""What all the rest shares: errors, files, seeded draws, the hub and plug-ins."""
