"""Reading bytes, listing folders and writing atomically."""
