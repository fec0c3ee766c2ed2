"""What every op stands on: the registry, the choice of back end, registration with PyTorch, and launching."""
