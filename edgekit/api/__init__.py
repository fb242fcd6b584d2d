"""The public classes and functions. Each loads the compiler only when it has a model to convert."""
