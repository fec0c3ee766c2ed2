"""One folder for each op or family of ops."""
