"""Graph transformations: autodiff, slice elimination, rematerialization and scheduling."""
