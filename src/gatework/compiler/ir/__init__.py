"""The intermediate representations: the dataflow graph of one step, and the loop IR that backends consume."""
