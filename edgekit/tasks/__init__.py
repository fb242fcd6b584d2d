"""What each kind of model returns, and how its raw outputs become that."""
