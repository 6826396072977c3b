"""Each command is one function here, which the command line and `import slidebench` both call."""
