"""The benchmark harness: problems, peers in processes of their own, and the machine's floor."""
