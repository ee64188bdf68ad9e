"""Runs graphs on the CPU, measures how far outputs are from the reference, and judges that."""
