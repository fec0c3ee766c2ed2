"""Other libraries' names for Tilewright's ops."""
