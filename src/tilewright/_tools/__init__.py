"""The command line and what it runs. These read only the registry and the public ops."""
