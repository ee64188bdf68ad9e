"""From a trtexec command to a recipe, and from a recipe to a trtexec command."""
