"""`profile`: where a program's contractions spend their time."""
