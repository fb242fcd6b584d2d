"""Finding how a model is fed and what its classes are called. Each value is given, read, measured or assumed."""
