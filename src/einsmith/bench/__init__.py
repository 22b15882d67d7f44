"""Times einsmith beside its peers, each in a process of its own, and beside the roofline."""
