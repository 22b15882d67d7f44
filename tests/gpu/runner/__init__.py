"""What `./test-gpu` runs. docs/gpu.md describes its stages and its archive."""
