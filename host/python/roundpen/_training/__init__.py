"""What the native loop calls in Python, and the `Trainer` that starts it."""
