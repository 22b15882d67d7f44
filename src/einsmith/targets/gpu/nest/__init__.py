"""The loop nest, which runs any general statement plainly."""
