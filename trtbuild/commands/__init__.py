"""The command line's parts. They import the library only once a command runs."""
