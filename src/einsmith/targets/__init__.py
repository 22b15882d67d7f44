"""One package for each kind of hardware. Each keeps apart the hardware, choosing and printing."""
