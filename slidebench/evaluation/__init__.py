"""This package is the pipeline that all commands share. Each stage has a file and returns a frozen
value: `plan`, `prepare`, `design`, `fit`, `score`, `record` and `output`, in that order."""
