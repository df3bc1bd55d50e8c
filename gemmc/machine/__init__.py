"""This machine, the named targets, and the options that choose one."""
