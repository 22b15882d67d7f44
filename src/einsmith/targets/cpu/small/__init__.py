"""The small kernel, for products that would not repay their planning."""
