"""The data model: the forms that a field takes between a source and a tensor."""
