"""Which TensorRT a recipe is for, and what each release and GPU can do."""
