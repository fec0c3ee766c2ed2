"""What each instruction does. A family's `decode` turns one instruction into a step on `Waves`, or gives None."""
