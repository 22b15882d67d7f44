"""From source to loaded code: compilers and the disk cache."""
