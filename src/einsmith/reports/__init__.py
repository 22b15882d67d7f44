"""What people read about plans and calls: explanations, profiles and their pictures."""
