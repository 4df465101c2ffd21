"""The sandbox provider for Inspect AI, which finds it by its entry point."""
