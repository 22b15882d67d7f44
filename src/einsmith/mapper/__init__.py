"""`einsmith.map`: from what users give, through the accelerator target, to what they read."""
