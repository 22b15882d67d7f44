"""Reads the SeeDot language (Gopinath et al., PLDI 2019), in both of its dialects."""
