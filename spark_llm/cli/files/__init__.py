"""The command line's readers and writers, for files as people save them."""
