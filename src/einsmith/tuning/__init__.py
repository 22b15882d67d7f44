"""Times a problem's best candidates, and remembers the winners."""
