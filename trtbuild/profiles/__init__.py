"""From named dimensions to optimization profiles and the shapes that are checked."""
