"""Instance matching from geometry alone: loose components, and regions welded into a larger surface."""
