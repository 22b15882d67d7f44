"""Calls on arrays that live on a GPU. Nothing here is imported until one arrives."""
